"""Reads an `hparams_file`, which is often typed by hand or saved by a spreadsheet."""

from __future__ import annotations

import contextlib
import csv
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from ..._errors import warn
from ..._storage import streams
from . import packages

_HEADER = ["key", "value"]


def read(path: str | os.PathLike[str], storage_options: streams.StorageOptions) -> Any:
    name = streams.name_of(path)
    reader = {".yaml": _yaml, ".yml": _yaml, ".csv": _csv}.get(os.path.splitext(name)[1].lower())
    if reader is None:
        raise ValueError(f"`hparams_file` takes a .yaml, .yml or .csv file, not {name}")
    try:
        with _on_disk(streams.with_options(path, storage_options)) as local:
            return reader(local, name)
    except FileNotFoundError:  # Lightning goes on too
        warn(f"{name} does not exist, so the class's defaults are used; correct `hparams_file`")
        return {}
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8; save it in that encoding") from None


@contextlib.contextmanager
def _on_disk(f: streams.FileLike) -> Iterator[str]:
    source = streams.open_source(f)
    if isinstance(source, bytes):
        yield os.fsdecode(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        streams.download(source, copy := os.path.join(folder, "hparams"))
        yield copy


def _yaml(path: str, name: str) -> Any:
    import yaml

    with open(path, encoding="utf-8") as file:
        try:
            top = yaml.compose(file, yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"{name} is not valid YAML; correct it. {error}") from None
    if top is None:
        raise _is_empty(name)
    if not isinstance(top, yaml.MappingNode):
        raise ValueError(f"{name} holds no mapping; write a line such as `lr: 0.1` for each value")
    return packages.each("core.saving.load_hparams_from_yaml")[0](path)


def _csv(path: str, name: str) -> Mapping[str, Any]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file) if "".join(row).strip()]
    if not rows:
        raise _is_empty(name)
    titles = [title.strip().lower() for title in rows[0]]
    has_header = set(_HEADER) <= set(titles)
    key, value = map(titles.index, _HEADER) if has_header else (0, 1)
    if short := [row for row in rows[has_header:] if len(row) <= max(key, value)]:
        raise ValueError(
            f"{name}: the row {','.join(short[0])!r} lacks a column; start with the line "
            "`key,value`, and put a comma between each key and its value"
        )
    if not has_header:
        warn(
            f"{name}: its first row, {','.join(rows[0])!r}, is skipped as a header, and keys are "
            "taken from the first column; start with the line `key,value` or `value,key`"
        )
    convert = packages.each("core.saving.convert")[0]
    return {row[key].strip(): convert(row[value]) for row in rows[1:]}


def _is_empty(name: str) -> ValueError:
    return ValueError(f"{name} is empty; leave `hparams_file` out to use the saved hyperparameters")
