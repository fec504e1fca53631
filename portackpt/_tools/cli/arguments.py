"""What the command accepts."""

from __future__ import annotations

import argparse
import re
import sys
from typing import NoReturn

from . import terminal

_FILE = "a path or a URL: a checkpoint, a torch, safetensors or .npz file, or a model's folder"
_EXIT_STATUS = (
    "Exit status: 0 for success, 1 if diff finds a difference or verify finds damage, "
    "2 for any other failure."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.tell(f"error: {message}; see `{self.prog} --help`")
        raise SystemExit(terminal.FAILED)


def _renaming(text: str) -> tuple[str, str]:
    old, sign, new = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, such as model/fc=model/head: {text!r}")
    return old, new


def _dtype(name: str) -> object:
    from ..._core import DTYPES
    from ..._file.dtypes import to_numpy

    known = [each for each in DTYPES if each.startswith(("float", "bfloat")) and to_numpy(each)]
    if name not in known:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(known)}: {name!r}")
    return to_numpy(name)


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if size := round(float(number) * (1024 if binary else 1000) ** power):
            return int(size)
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, not {text!r}")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """Abbreviated options are refused, since a later option could change what one means."""
    parser = _Parser(
        prog="portackpt",
        description="Inspect, verify, compare and convert checkpoints.",
        epilog=_EXIT_STATUS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument(
        "--cmake-dir",
        action="store_true",
        help="print the folder to give CMake as portackpt_DIR, for find_package(portackpt)",
    )
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=_EXIT_STATUS, allow_abbrev=False
        )

    inspect = command("inspect", "show paths, dtypes, shapes, devices, tied tensors and sizes")
    inspect.add_argument("file", metavar="FILE", help=_FILE)
    inspect.add_argument(
        "--all",
        action="store_true",
        help=(
            "show everything that the file holds: every repeated layer, whole strings, and "
            "objects' attributes"
        ),
    )
    inspect.add_argument("--json", action="store_true", help="list every path as JSON, for scripts")
    inspect.add_argument(
        "--stats",
        action="store_true",
        help="read each tensor and show its minimum, maximum, mean, norm, NaNs and infinities",
    )

    verify = command("verify", "check every checksum")
    verify.add_argument("files", metavar="FILE", nargs="+", help=_FILE)

    diff = command("diff", "show added, removed and changed paths")
    diff.add_argument("old", metavar="OLD", help=_FILE)
    diff.add_argument("new", metavar="NEW", help="the checkpoint to compare it with")
    diff.add_argument(
        "--values",
        action="store_true",
        help=(
            "compare only values, and ignore devices, tied tensors, order, classes, settings and "
            "metadata"
        ),
    )
    diff.add_argument(
        "--sort",
        choices=("tree", "relative"),
        default="tree",
        help=(
            "tree (the default) lists paths in the file's order; relative puts NaNs and "
            "infinities first, and then the largest relative changes"
        ),
    )
    for each in (inspect, diff):
        each.add_argument(
            "paths",
            metavar="PATH",
            nargs="*",
            default=[],
            help="show only these paths or globs, such as 'model/**/bias'",
        )

    convert = command("convert", "convert from or to torch, safetensors and NumPy files")
    convert.add_argument(
        "source",
        metavar="SRC",
        help="the file or folder to read; its format is recognised by its content",
    )
    convert.add_argument(
        "destination",
        metavar="DST",
        help=(
            "the file to write, whose extension chooses the format; a final / writes a folder for "
            "from_pretrained"
        ),
    )
    convert.add_argument(
        "--subtree",
        default="",
        metavar="PATH",
        help="export only what is at this path, such as model, and drop that prefix from the names",
    )
    for flag, does in (("--select", "keep only"), ("--exclude", "leave out")):
        convert.add_argument(
            flag, action="append", metavar="PATH", help=f"{does} this path or glob; may be repeated"
        )
    convert.add_argument(
        "--rename",
        action="append",
        type=_renaming,
        metavar="OLD=NEW",
        help="move what is under the path OLD to NEW; may be repeated",
    )
    convert.add_argument(
        "--dtype",
        type=_dtype,
        help=(
            "convert floating-point tensors to this dtype, such as bfloat16; a torch optimizer's "
            "state keeps its dtype"
        ),
    )
    convert.add_argument(
        "--shard-size",
        type=_size,
        metavar="SIZE",
        help="the size limit of each shard, such as 500MB or 2GiB, if DST ends in .index.json or /",
    )
    convert.add_argument(
        "--config",
        metavar="FILE",
        help="the model's config.json or its folder, if SRC has a bare state dict",
    )
    convert.add_argument(
        "--trusted",
        action="append",
        default=[],
        metavar="NAME",
        help=(
            "allow this class or package to be used for the model's config, if the config is not "
            "one of Transformers' own; may be repeated"
        ),
    )
    convert.add_argument(
        "--old-format", action="store_true", help="write the format of torch before 1.6"
    )
    convert.add_argument(
        "--compress", action="store_true", help="compress a checkpoint's tensors, without loss"
    )
    convert.add_argument(
        "--accept-edits",
        action="store_true",
        help=(
            "convert a checkpoint that another HDF5 program has edited; damage cannot be told "
            "from an edit, so it is accepted too"
        ),
    )

    for each in (inspect, verify, diff):
        each.add_argument(
            "--foreign",
            action="store_true",
            help="also read HDF5 that another program wrote or edited, through h5py",
        )
    for each in (inspect, verify, diff, convert):
        each.add_argument(
            "--base",
            metavar="BASE",
            help=(
                "the base file of an incremental checkpoint, or the folder that holds the base, "
                "if the base is not next to the checkpoint"
            ),
        )
        each.add_argument(
            "--progress",
            action=argparse.BooleanOptionalAction,
            help="show a progress bar; on by default on a terminal",
        )

    defaults = argparse.Namespace(owns_process=arguments is None)
    options, rest = parser.parse_known_args(arguments, defaults)
    if "paths" in options and not any(each.startswith("-") for each in rest):
        options.paths += rest  # argparse leaves over the paths that follow an option
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if not (options.command or options.version or options.cmake_dir):
        parser.error(f"expected a command: {', '.join(commands.choices)}")
    if vars(options).get("progress") is None:
        options.progress = sys.stderr is not None and sys.stderr.isatty()
    return options
