from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._errors import PARTLY_RESTORED, Error, naming, tagged, warn
from .._format import paths, streams
from .._format.collector import collector_paused
from .._format.file import File
from .._format.progress import Progress, tracking
from .._move import Mover
from .._printable import listed
from .._tensors.placement import DeviceSpec, Placement
from .._tree.trust import Trusted
from .._tree.walk import tensors_in
from .matching import Matcher
from .no_match import nothing_matches
from .plan import Plan
from .report import RestoreReport
from .source import Rename, Source
from .target_trust import TargetTrust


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
) -> RestoreReport:
    """Fill objects that you built, in place, matching everything by path.

    Names, shapes and checksums are all checked before anything changes. `rename` maps the file's
    path prefixes to the target's, or is a function of a whole path. `select` takes paths or globs
    of the file. With `strict=False`, what is missing, unexpected or of another shape is skipped and
    reported. `device` moves the target, gives its meta tensors memory, and places whatever has to
    be created; only that needs `trusted`, and not for the classes of the objects that it replaces.
    Plain values, such as a step count, are replaced in the target, so read them back from it.
    """
    with naming(streams.name_of(f)), collector_paused():
        trust, placement = TargetTrust(trusted), Placement(device)
        with File(f, verify=verify, foreign=foreign) as file:
            plan = Plan(file, Source(file, rename, select), trust, placement, strict=strict)
            Matcher(plan, target).run()
            if plan.findings.is_blank():
                raise nothing_matches(plan.source, target, plan.findings.report.missing)
            plan.findings.raise_if_unfit()
            mover = None
            if device is not None or plan.fills.meta_devices:
                mover = Mover(target, placement, plan.fills.meta_devices)
                placement.check_all_matched(
                    [*mover.check(), *(p for p, _ in paths.walk(file.root))]
                )
            plan.check()
            if plan.fills.meta_devices and select is None:
                _warn_of_meta_tensors(plan, target)
            large = plan.large_datasets()
            total = (1 + verify) * sum(node.nbytes for node in large) if progress else 0
            with tracking(progress, f"Restoring {file.name}", total) as file.advance:
                plan.run(plan.early)
                file.check(large, keep_cached=True)
                with _changing(file.name):
                    _apply(plan, mover)
            placement.warn_of_fallback(file.name)
            return plan.findings.report


def _warn_of_meta_tensors(plan: Plan, target: Any) -> None:
    """Some operations take a meta tensor without complaint, and compute garbage from it."""
    known = plan.fills.meta_devices.keys() | plan.fills.unrestored
    left = [path for path, t in tensors_in(target) if t.is_meta and id(t) not in known]
    if left:
        warn(
            f"{plan.file.name} has no values for {listed(left, 1)}, left on the meta device "
            "(a state dict lacks non-persistent buffers); compute them before using the model, or "
            "save the model itself"
        )


def _apply(plan: Plan, mover: Mover | None) -> None:
    for prepare in plan.before_reading:
        prepare()
    if mover is not None:
        mover.run()
    plan.fills.materialise()
    plan.fills.run()
    for prepare in plan.before_late_reading:
        prepare()
    with torch.inference_mode(False):  # or an optimizer could not step with its new state
        plan.run(plan.late)
    for stage in sorted(plan.actions):
        for action in plan.actions[stage]:
            action()


@contextlib.contextmanager
def _changing(file: str) -> Iterator[None]:
    notice = "the target is partly restored, so restore it again or build it anew"
    try:
        yield
    except Error as error:
        tagged(error, PARTLY_RESTORED).args = (f"{error}; {notice}",)
        raise
    except Exception as error:
        failure: Exception
        if not isinstance(error, OSError):
            failure = Error(f"{type(error).__name__}: {error}; {notice}")
        elif error.errno is None:
            failure = OSError(f"{file}: {error}; {notice}")
        else:
            failure = OSError(error.errno, f"{error.strerror}; {notice}", error.filename or file)
        raise tagged(failure, PARTLY_RESTORED) from error
