"""Text from a file, made safe to show to a person."""

from __future__ import annotations


def printable(text: str) -> str:
    """One line, with escapes for what a terminal would obey: controls, bidi marks and the like."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def listed(names: list[str], most: int) -> str:
    """As in "a, b and 7 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
