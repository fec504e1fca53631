"""The error for a target that has nothing in common with the file, with a call that would work."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .._engine.ledger import Ledger
from .._engine.registry import is_unit, kind_of
from .._engine.walk import walk
from .._errors import MismatchError
from .._file import names, paths
from .._file.entry import Entry
from .._printable import listed
from .._report import RestoreReport

_TRIED = 20  # so many paths are enough to find a prefix


WRAPPED_BY_NUMPY = (
    "NumPy saves a dict as an array of one object, so `load` that array, and `save` its item()"
)


def _is_wrapped(entry: Entry) -> bool:
    items = entry.node.at("data/0") if entry.node and entry.type == "numpy_other" else None
    return items is not None and items.children is not None


def advice_on_names(top: Entry, report: RestoreReport) -> Iterator[str]:
    """For a restore that fails though something matches. `strict=False` would lose these."""
    if not report.restored and any(map(_is_wrapped, (top, *top.children.values()))):
        yield WRAPPED_BY_NUMPY
    others, lacking = (
        report.skipped + report.unexpected,
        [p for p in report.missing if "/" not in p],
    )
    if report.missing and (prefix := _prefix(report.missing, others)):
        below = {f"{prefix}/{paths.canonical(path)}" for path in others}
        if below.issuperset(map(paths.canonical, report.missing)) and top.type != "module":
            yield f"if the whole file belongs under {prefix}, pass rename={{'': {prefix!r}}}"
    elif len(lacking) == 1 and (near := difflib.get_close_matches(lacking[0], report.skipped, 1)):
        yield f"if you meant {near[0]}, pass rename={{{near[0]!r}: {lacking[0]!r}}}"


def nothing_matches(top: Entry, target: Any, ledger: Ledger) -> MismatchError:
    saved = [] if top.type == "dict" and not top.children else list(_ends(top))
    # Outside `select` nothing counts as missing, so the target has to say what it has.
    own = ledger.report.missing or [
        visit.path
        for visit in walk(target)
        if visit.is_owned
        and (visit.kind.is_matched or (visit.kind.stateful and visit.kind.name != "module"))
    ]
    if not own and isinstance(target, dict):
        own = names.names_of(list(target))
    remedy = _working_call(top, saved, own, target) or ledger.advised(
        "check the file, give the target the same outer keys, or map one onto the other with "
        "`rename`"
    )
    has = "the file has" if top.is_whole else "`select` takes"
    return MismatchError(
        f"nothing matches: {has} {_some(saved)}, and the target has {_some(own)}", remedy
    )


def _ends(entry: Entry) -> Iterator[str]:
    if is_unit(entry) or not entry.children:
        yield entry.path
    else:
        for child in entry.children.values():
            yield from _ends(child)


def _some(found: list[str]) -> str:
    return listed([paths.shown(path) for path in found], 4) or "no state"


def _working_call(top: Entry, saved: list[str], own: list[str], target: Any) -> str | None:
    name = "model" if kind_of(target).name == "module" else "target"
    if prefix := _prefix(saved, own):
        entry = top.children.get(prefix)
        if entry is None or entry.node is None or top.type not in ("dict", "ordered_dict"):
            call = f"{name}, f, select={prefix!r}, rename={{{prefix!r}: ''}}"
        else:
            needs_select = not top.is_whole or _has_bare_tensors(top)
            call = f"{{{names.key_of(prefix)!r}: {name}}}, f"
            call += f", select={prefix!r}" if needs_select else ""
        return f"the file has the target's paths under {prefix}, so call restore({call})"
    prefix = _prefix(own, saved)
    if prefix and isinstance(target, dict) and prefix in target:
        return f"the file has no outer key {prefix!r}, so call restore(target[{prefix!r}], f)"
    return None


def _has_bare_tensors(root: Entry) -> bool:
    """A target may not leave those out."""
    return any(each.node is None or each.node.is_tensor for each in root.children.values())


def _prefix(longer: list[str], shorter: list[str]) -> str | None:
    """What most often has to go before one of `shorter` to make it one of `longer`."""
    ends = [f"/{paths.canonical(path)}" for path in shorter[:_TRIED] if path]
    found = Counter(
        path.removesuffix(end)
        for path in map(paths.canonical, longer)
        for end in ends
        if path.endswith(end)
    )
    return found.most_common(1)[0][0] if found else None
