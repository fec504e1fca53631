"""Recognises files, and reads those of other libraries, without torch or any code of a file's."""

from .recognition import open_file

__all__ = ["open_file"]
