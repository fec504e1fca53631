"""Bytes: paths, URLs, file objects and folders."""
