"""The public operations: each checks its arguments, and has the engine do the work."""

from .. import _backends  # noqa: F401  importing it enters the kinds
