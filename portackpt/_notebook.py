"""HTML for a notebook. Names come from a file, so all text is escaped."""

from __future__ import annotations

from collections.abc import Iterable


def section(title: str, lines: Iterable[str], *, is_open: bool) -> str:
    """One that folds away, and scrolls if it is long."""
    from html import escape  # its table of entities would show in the time of a first load

    body = escape("\n".join(lines))
    return (
        f"<details{' open' if is_open else ''}><summary>{escape(title)}</summary>"
        f'<pre style="max-height: 30em; overflow: auto; white-space: pre">{body}</pre></details>'
    )
