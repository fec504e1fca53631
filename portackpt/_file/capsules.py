"""The DLPack capsules that the core makes."""

from __future__ import annotations

import ctypes
from typing import Any

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(capsule: Any) -> int:
    """A DLPack tensor starts with the pointer to its data."""
    return ctypes.c_void_p.from_address(_pointer_of(capsule, b"dltensor")).value or 0
