"""Finds what could run code in a saved config, and so needs trust."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from omegaconf import grammar_parser

from ..._engine.survey import Survey
from ..._file import atoms, names, paths
from ..._file.entry import Entry
from ..._file.node import malformed

_PATHS = ("posix_path", "pure_posix_path", "windows_path", "pure_windows_path")
_PLAIN = {*atoms.DECODERS, *_PATHS, "dict", "list", "tuple", "config_class"}


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[bool, bool]:
    """Whether it calls a resolver, and whether an interpolation in it has another inside."""
    grammar = grammar_parser.OmegaConfGrammarParser
    try:
        pending = [(grammar_parser.parse(text), 0)]
    except Exception:  # a resolver may paste a key, which need not parse, into an interpolation
        return True, True
    calls, deepest = False, 0
    while pending:
        part, depth = pending.pop()
        calls |= isinstance(part, grammar.InterpolationResolverContext)
        depth += isinstance(part, grammar.InterpolationContext)
        deepest = max(deepest, depth)
        pending += ((child, depth) for child in getattr(part, "children", None) or ())
    return calls, deepest > 1


def _calls_resolver(text: str) -> bool:
    return "${" in text and ":" in text and _parsed(text)[0]


def has_nested(text: str) -> bool:
    return text.count("${") > 1 and _parsed(text)[1]


def _texts(entry: Entry) -> list[str]:
    node = entry.stored
    if node.children is None and node.dtype == "string" and node.shape:
        return entry.file.texts(node, entry.path)
    is_text = node.children is None and node.type == "str"
    return [entry.file.text(node, entry.path)] if is_text else []


def hazards_in(top: Entry, survey: Survey) -> list[tuple[str, str | None]]:
    """What needs trust: a path and a text for each resolver, and a path for each other object."""
    found: list[tuple[str, str | None]] = []
    seen, pending = {top.stored}, [("", top)]
    while pending:
        above, group = pending.pop()
        for name in group.stored.children or ():
            link: Any = group.link(name)
            path, entry = paths.join(above, name), link.referent()
            node = entry.stored
            survey.budget.copy(node, top.path)
            if _calls_resolver(names.unescape(name) if "${" in name else ""):
                found.append((path, name))
            if node.type not in _PLAIN or "class" in node.attrs:
                found.append((path, None))
                continue
            if node.children and node in seen:  # each level of these would double the config
                raise malformed(top.path, "it has the same dict or list twice")
            seen.add(node)
            pending.append((path, entry))
            for count, text in enumerate(_texts(entry)):
                if _calls_resolver(text):
                    found.append((path if node.type == "str" else f"{path}/{count}", text))
    return found


def may_call(top: Entry) -> bool:
    """Whether a config that is stored as an `object` has anything that could call a resolver."""
    found = top.reachable()
    return any(e.type == "numpy_other" or any(map(_calls_resolver, _texts(e))) for e in found)


def held_texts(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """The texts of plain items whose calls no other item can steer, as in `${eval:${x}}`."""
    if type(value) is str and not has_nested(value):
        yield path, value
    elif type(value) is dict:
        for name, each in zip(names.names_of(list(value)), value.values(), strict=True):
            yield from held_texts(each, paths.join(path, name))
    elif type(value) in (list, tuple):
        for count, each in enumerate(value):
            yield from held_texts(each, paths.join(path, str(count)))
