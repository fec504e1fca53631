"""A config to plain items and back.

OmegaConf's indexing, iteration and `==` resolve interpolations, so this uses the nodes themselves.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import omegaconf
from omegaconf import AnyNode, DictConfig, ListConfig, UnionNode
from omegaconf._utils import is_structured_config

from .resolvers import has_nested

Keys = tuple[Any, ...]

# Before 2.4, OmegaConf makes a ListConfig of a tuple.
_TupleConfig = getattr(omegaconf, "TupleConfig", ListConfig)
CONFIGS: dict[type, Any] = {dict: DictConfig, list: ListConfig, tuple: _TupleConfig}
FLAGS = ("struct", "readonly", "allow_objects", "convert")


def contents_of(node: Any) -> dict[Any, Any] | None:
    """The child nodes of a container, unless that is None, missing or an interpolation."""
    content = vars(node).get("_content")
    if isinstance(content, list):
        return dict(enumerate(content))
    return content if isinstance(content, dict) else None


def nodes_in(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    while isinstance(node, UnionNode) and isinstance(node._value(), omegaconf.Node):
        node = node._value()
    yield keys, node
    for key, child in (contents_of(node) or {}).items():
        yield from nodes_in(child, (*keys, key))


def place_of(config: Any) -> tuple[Any, Keys]:
    """The outermost config, and the keys that lead from it to this one."""
    keys: Keys = ()
    while (parent := vars(config).get("_parent")) is not None:
        keys = keys if isinstance(parent, UnionNode) else (config._key(), *keys)
        config = parent
    return config, keys


def interpolations(config: Any) -> list[str]:
    values = (node._value() for _, node in nodes_in(config))
    return [value for value in values if isinstance(value, str) and "${" in value]


def mentioned(root: Any, own: Any) -> set[Any]:
    """The top-level keys that interpolations under the key `own` could lead to."""
    contents = contents_of(root) or {}
    found, pending = {own}, [own]
    while pending:
        texts = interpolations(contents[pending.pop()])
        if any(map(has_nested, texts)) or type(root) is not DictConfig:
            return set(contents)
        text = " ".join(texts).replace("\\", "")
        pending += (new := [key for key in contents if key not in found and str(key) in text])
        found.update(new)
    return found


@dataclasses.dataclass(frozen=True)
class Class:
    """A schema or an enum. The wrapper keeps a file from calling it."""

    cls: Any


def class_in(node: Any) -> type | None:
    value, schema = node._value(), node._metadata.object_type
    if isinstance(value, enum.Enum):
        return type(value) if value.name in type(value).__members__ else None
    return schema if contents_of(node) is not None and is_structured_config(schema) else None


def to_plain(node: Any, keys: Keys, notes: list[dict[str, Any]], hole: Keys | None = None) -> Any:
    """Its value, with None at `hole`. What that does not show is added to `notes`."""
    if keys == hole:
        return None
    node = next(nodes_in(node))[1]
    value, contents, cls = node._value(), contents_of(node), class_in(node)
    note = {flag: state for flag, state in node._metadata.flags.items() if flag in FLAGS}
    if note or cls:
        notes.append({"keys": list(keys), **note, **({"class": Class(cls)} if cls else {})})
    if contents is None:
        if type(value).__name__ == "_EscapedMissing":
            return f"\\{value}"
        return value.name if cls else value
    items = {key: to_plain(child, (*keys, key), notes, hole) for key, child in contents.items()}
    if isinstance(node, DictConfig):
        return items
    return list(items.values()) if isinstance(node, ListConfig) else tuple(items.values())


def from_plain(
    value: Any, keys: Keys, parent: Any, notes: dict[Keys, Any], own: dict[Keys, Any]
) -> Any:
    """The reverse of `to_plain`. `own` has the value for the hole."""
    value, note, key = own.get(keys, value), notes.get(keys, {}), keys[-1] if keys else None
    cls = note["class"].cls if isinstance(note.get("class"), Class) else None
    if type(value) in CONFIGS:
        node = CONFIGS[type(value)](type(value)(), key=key, parent=parent)
        items = value.items() if type(value) is dict else enumerate(value)
        made = {k: from_plain(each, (*keys, k), node, notes, own) for k, each in items}
        vars(node)["_content"] = made if type(value) is dict else list(made.values())
        if type(value) is dict and is_structured_config(cls):
            node._metadata.object_type = cls
    elif type(value) is str and value.lstrip("\\") == "???":
        node = AnyNode(value, key, parent)  # which removes the escape, if there is one
    else:
        node = AnyNode(None, key, parent)
        node._val = getattr(cls, "__members__", {}).get(value, value) if cls else value
    for flag in FLAGS:
        if flag in note:
            node._set_flag(flag, note[flag] is True)
    return node
