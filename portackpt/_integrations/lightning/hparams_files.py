"""Reads an `hparams_file`, which is often typed by hand or saved by a spreadsheet."""

from __future__ import annotations

import csv
import io
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ..._storage import copies, streams
from . import packages

_HEADER = ("key", "value")
_SEPARATORS = ",;\t"
_FLAGS = {"true": True, "false": False}
_EXPONENT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)[eE][-+]?[0-9]+$")


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """With the floats of YAML 1.2. PyYAML alone takes 1e-3 for a string."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def read(
    path: str | os.PathLike[str], storage_options: streams.StorageOptions, saved: Mapping[str, Any]
) -> Any:
    """`saved` has the checkpoint's own hyperparameters, which show what each key is meant to be."""
    name = streams.name_of(path)
    extension = os.path.splitext(name)[1].lower()
    if extension not in (".yaml", ".yml", ".csv"):
        raise ValueError(f"`hparams_file` takes a .yaml, .yml or .csv file, not {name}")
    try:
        raw = copies.contents(streams.with_options(path, storage_options))
        text = io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8; save it in that encoding") from None
    if extension == ".csv":
        return _csv(text, name, saved)
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "hparams")).write_text(_tagged_yaml(text, name, saved))
        return packages.each("core.saving.load_hparams_from_yaml")[0](copy)


def _tagged_yaml(text: str, name: str, saved: Mapping[str, Any]) -> str:
    """The same document in ASCII, with a tag on each float that Lightning's loader would miss."""
    try:
        top = yaml.compose(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{name} is not valid YAML; correct it. {error}") from None
    if top is None:
        raise _is_empty(name)
    if not isinstance(top, yaml.MappingNode):
        raise ValueError(f"{name} holds no mapping; write a line such as `lr: 0.1` for each value")
    _check_keys((str(key.value) for key, _ in top.value), name, saved)
    _follow_saved(top, saved, name, "", set())
    return str(yaml.serialize(top))


def _follow_saved(node: Any, old: Any, name: str, key: str, seen: set[int]) -> None:
    """Has each unquoted scalar below `node` be text or a number, as the saved value `old` is."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        members = old if isinstance(old, Mapping) else getattr(old, "__dict__", {})
        by_text = {str(each): value for each, value in members.items()}
        for each, child in node.value:
            _follow_saved(child, by_text.get(str(each.value)), name, str(each.value), seen)
    elif isinstance(node, yaml.SequenceNode):
        items = old if isinstance(old, Sequence) and not isinstance(old, str) and old else [None]
        for index, child in enumerate(node.value):
            _follow_saved(child, items[min(index, len(items) - 1)], name, key, seen)
    elif node.style is None:
        if _only_looks_like_a_float(node.value, old):
            node.tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, node.value, (True, False))
        # OmegaConf fills in `${...}` later.
        if node.tag.endswith(":str") and isinstance(old, (int, float)) and "${" not in node.value:
            raise _is_no_number(f"{name}: line {node.start_mark.line + 1}", node.value, key, old)


def _only_looks_like_a_float(text: str, old: Any) -> bool:
    """As the commit hash 7e312345 does."""
    return bool(_EXPONENT.match(text)) and (isinstance(old, str) or math.isinf(float(text)))


def _csv(text: str, name: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The header tells the separator, and which column is which."""
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator)
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
        if not rows:
            raise _is_empty(name)
        titles = [title.strip().lower() for title in rows[0][1]]
        if set(_HEADER) <= set(titles):
            break
    else:
        raise ValueError(
            f"{name} starts with {text.strip().splitlines()[0][:80]!r}, which is not its header; "
            "make `key,value` the first line"
        )
    key, value = map(titles.index, _HEADER)
    found = []
    for line, row in rows[1:]:
        where = f"{name}: line {line}"
        if len(row) <= max(key, value) or "".join(row[len(titles) :]).strip():
            raise ValueError(
                f"{where} has {len(row)} of the header's {len(titles)} columns; give it a key and "
                f"a value, in quotes if that holds a {separator!r}"
            )
        found.append((row[key].strip(), _value(row[key].strip(), row[value], where, saved)))
    _check_keys((each for each, _ in found), name, saved)
    return dict(found)


def _value(key: str, cell: str, where: str, saved: Mapping[str, Any]) -> Any:
    """A table has no types, so a cell that is as Lightning wrote it gives the saved value."""
    old = saved.get(key)
    if key in saved and cell == ("" if old is None else str(old)):
        return old
    cell = cell.strip()
    value = _FLAGS.get(cell.lower(), packages.each("core.saving.convert")[0](cell))
    if _only_looks_like_a_float(cell, old):
        value = cell
    if isinstance(value, tuple) and not cell.startswith("("):
        raise ValueError(
            f"{where} has {cell!r} for {key}; write a number with a decimal point and no other "
            "mark, or put a tuple in parentheses"
        )
    if isinstance(value, str) and isinstance(old, (int, float)) and cell[:1] not in ("'", '"'):
        raise _is_no_number(where, cell, key, old)
    return value


def _is_no_number(where: str, text: str, key: str, old: Any) -> ValueError:
    return ValueError(
        f"{where} has {text!r} for {key}, which the checkpoint has as {old!r}; write it in the "
        "same form, or in single quotes if it is meant as text"
    )


def _check_keys(keys: Iterable[str], name: str, saved: Mapping[str, Any]) -> None:
    """A key that the class does not take is dropped, so its default would silently stand in."""
    counts = Counter(keys)
    absent = {str(key).lower(): key for key in saved if key not in counts}
    for key, count in counts.items():
        if count > 1:
            raise ValueError(f"{name} gives {key} twice; remove one of the lines")
        if key not in saved and (meant := absent.get(key.lower())):
            raise ValueError(
                f"{name} has {key} where the checkpoint has {meant}; use the checkpoint's spelling"
            )


def _is_empty(name: str) -> ValueError:
    return ValueError(f"{name} is empty; leave `hparams_file` out to use the saved hyperparameters")
