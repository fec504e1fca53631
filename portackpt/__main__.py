"""The `portackpt` command."""

from __future__ import annotations

import os

from ._tools.cli import terminal
from ._tools.cli.arguments import parse


def cmake_dir() -> str:
    """A wheel carries the C++ library inside the package; a checkout has it beside it."""
    package = os.path.dirname(os.path.realpath(__file__))
    carried = os.path.join(package, "_native")
    home = carried if os.path.isdir(carried) else os.path.dirname(package)
    return os.path.join(home, "cmake", "from_source")


def _run(arguments: list[str] | None) -> int:
    options = parse(arguments)
    if options.version:
        from ._core import VERSION

        terminal.show([f"portackpt {VERSION}"])
    elif options.cmake_dir:
        print(cmake_dir(), flush=True)
    else:
        from ._tools.cli.commands import COMMANDS

        return COMMANDS[options.command](options)
    return terminal.OK


def main(arguments: list[str] | None = None) -> int:
    """Without `arguments` this is the process's command, and it may end the process."""
    return terminal.guarded(lambda: _run(arguments))


if __name__ == "__main__":
    raise SystemExit(main())
