from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from .._engine.findings import NOTHING, Findings
from .._engine.leaf import META, Leaf, Memory
from .._engine.match import Matcher
from .._engine.placement import DeviceSpec, Placement
from .._engine.plan import execute
from .._engine.reading import Options
from .._engine.trust import Trust, Trusted
from .._engine.walk import walk
from .._errors import naming
from .._file import paths
from .._file.collector import collector_paused
from .._file.entry import Entry
from .._file.renaming import Rename, Renaming
from .._file.selection import Selection
from .._formats import open_file
from .._report import RestoreReport
from .._storage import origins, streams
from .._storage.progress import Progress
from .load import arrays_without_torch
from .move import prepare_move
from .no_match import nothing_matches


def restore(
    target: Any,
    f: streams.FileLike,
    *,
    strict: bool = True,
    rename: Rename = None,
    select: str | Iterable[str] | None = None,
    device: DeviceSpec = None,
    verify: bool = True,
    trusted: Trusted = (),
    foreign: bool = False,
    progress: Progress = None,
    attributes: bool | None = None,
    exclude: str | Iterable[str] = (),
    storage_options: streams.StorageOptions = None,
    base: streams.FileLike | None = None,
) -> RestoreReport:
    """Fill objects that you built, in place, matching everything by path.

    Names, shapes and checksums are all checked before anything changes. Each tensor, NumPy array,
    container and object in the target stays the same object. What cannot be filled, such as a step
    count, is replaced in its container, so read it back from there.

    `rename` maps the file's path prefixes to the target's, or is a function of a whole path.
    `select` takes paths or globs of the file, and `exclude` those to leave alone. With
    `strict=False`, what is missing, unexpected or of another shape is skipped and reported.
    `device` moves the target, gives its meta tensors memory, and places whatever has to be created;
    only that needs `trusted`, and not for classes that the target holds or that its methods make.

    A number or flag that a module or an optimizer holds is taken if the object's methods update it,
    as they do a counter, and stays if it comes from the constructor's arguments, as a dropout rate
    does. Any other that differs is a mismatch. `attributes=True` takes them all, and also the saved
    shape of whatever is not a parameter. `attributes=False` keeps them all.
    """
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    with naming(streams.name_of(f)), collector_paused():
        trust, placement = Trust(trusted, "leave it out with `select`"), Placement(device)
        options = Options(trust, placement, arrays=arrays_without_torch(), memory=Memory.ORDINARY)
        renaming, excluded = Renaming(rename), paths.Patterns("exclude", exclude)
        with open_file(f, verify=verify, foreign=foreign, cache=None, base=base) as file:
            selection = None
            if select is not None or excluded:
                selection = Selection(file.root, select, excluded, renaming.new_path)
            top = Entry.top(file, selection)
            matcher = Matcher(
                top, selection, renaming, options, strict=strict, attributes=attributes
            )
            plan, findings = matcher.run(target), matcher.findings
            excluded.check_all_matched(visit.path for visit in walk(target))
            if findings.is_blank():
                raise nothing_matches(matcher.top, target, findings)
            if plan.meta_devices and select is None:
                _find_meta_arrays(target, plan.meta_devices, findings)
            findings.raise_if_unfit()
            move = None
            if device is not None or plan.meta_devices:
                known = (path for path, _ in paths.walk(file.root))
                move = prepare_move(target, placement, plan.meta_devices, known)
            plan.check()
            execute(plan, move, progress)
            if select is None:
                origins.note(f, "restored", target)
            placement.warn_of_fallback(file.name)
            return findings.report


def _find_meta_arrays(target: Any, placed: Container[int], findings: Findings) -> None:
    """Some operations take a meta tensor without complaint, and compute garbage from it."""
    report = findings.report
    named = {*report.missing, *report.mismatched, *report.restored}
    found = [v for v in walk(target) if isinstance(v.kind, Leaf) and v.kind.device(v.obj) == META]
    excused = {id(visit.obj) for visit in found if visit.path in named or id(visit.obj) in placed}
    for visit in found:
        if id(visit.obj) not in excused:
            remedy = (
                "a state dict lacks non-persistent buffers, so compute it or save the model itself"
            )
            findings.lost(visit.path, NOTHING, "a meta tensor", remedy)
