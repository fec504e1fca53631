from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from .._engine.execution import Execution
from .._engine.findings import NOTHING, Advice, Lost
from .._engine.leaf import META, Leaf, Memory
from .._engine.ledger import Ledger
from .._engine.match import make_plan
from .._engine.options import Options
from .._engine.placement import DeviceSpec, Placement
from .._engine.planner import Request
from .._engine.registry import is_unit
from .._engine.trust import Trust, Trusted
from .._engine.walk import walk
from .._errors import MismatchError
from .._file import paths
from .._file.collector import collector_paused
from .._file.entry import Entry
from .._file.file import File
from .._file.renaming import Rename, Renaming
from .._file.selection import Selection
from .._file.sharded import views
from .._file.sharded.views import PerRank, View
from .._formats import open_file
from .._report import RestoreReport
from .._storage import origins, streams
from .._storage.progress import Progress
from .._storage.ranks import ALONE, Ranks
from .agreement import agree
from .collective import Collective, place_in, ranks_for
from .edits.kinds import Edit
from .edits.restoring import Edits
from .load import arrays_without_torch
from .move import prepare_move
from .no_match import advice_on_names, nothing_matches
from .per_rank import refuse_undecided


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
    edits: Edit | Iterable[Edit] = (),
    collective: Collective = None,
) -> RestoreReport:
    """Fill objects that you have built with the state in a checkpoint.

    Use it to resume a run: build the model and the optimizer as usual, put them
    in the same tree that you saved, and restore that tree. Everything is
    matched by its path, so the order of layers, the devices, and wrappers such
    as DDP make no difference.

    The tensors, modules, optimizers and containers in the target stay the same
    objects. A value that cannot be changed in place, such as a step count, is
    replaced in its container, so read it back from there.

    All names, shapes and checksums are checked before the target changes. If
    the disk or your own load code fails after that, the error says that the
    target is partly restored. In a collective call, either all ranks are
    restored or all raise the same error.

    Args:
        target: The tree to fill, such as a model, or a dict with a model and an
            optimizer. A dict may leave out whole top-level entries of the file,
            other than bare tensors.
        f: The checkpoint: a path, a URL or a binary file object. It may also be
            a sharded directory, or a torch, safetensors or NumPy file.
        strict: If False, whatever is missing, unexpected or of another shape is
            skipped and reported instead of being an error.
        rename: A dict from the file's path prefixes to the target's, or a
            function from a saved path to its new path or None.
        select: One or more paths or globs of the file. Only what they match is
            restored.
        device: One device, or a dict from path prefixes to devices. The target
            is moved there, and its meta tensors get their memory there. By
            default, tensors stay where they are.
        verify: If False, the checksums of uncompressed tensors are not checked.
        trusted: Classes and functions that the file may use, as in `load`. Only
            values that have to be created need this, and not if the target
            holds an object of their class or its methods make one.
        foreign: If True, HDF5 files that another program wrote or edited are
            read too.
        progress: True for a progress bar, or a function that is called with the
            bytes done and the total.
        attributes: Decides about plain attributes, such as numbers and flags,
            that differ from the file's. By default, one that the object's
            methods update (a counter) is restored, one that comes from the
            constructor's arguments (a dropout rate) is kept, and any other is a
            mismatch. True restores them all, and also gives the saved shape to
            arrays that are not parameters. False keeps them all.
        exclude: One or more paths or globs to leave as they are.
        storage_options: Options for a URL's back end, such as credentials.
        base: For an incremental checkpoint whose base is not beside it, the
            base's file or folder.
        edits: One or more of `Resize`, `Concat`, `Split` and `Transpose`, which
            fit saved tensors and their optimizer state to a changed model.
            `rename`, `select` and `exclude` see the edited paths.
        collective: True, or a process group, if every rank makes this call. By
            default a call is collective only if the tree is sharded.

    Returns:
        A `RestoreReport`, which lists what was restored and what was not.

    Raises:
        MismatchError: The file does not fit the target. The message lists the
            paths that differ.
        UntrustedError: The file needs a class or function that is not in
            `trusted`.
        UnsupportedError: A value cannot be restored, or the file needs a newer
            portackpt.
        DeviceError: A device that you asked for is not available.
        CorruptError: The file is damaged or cut short.
        FormatError: The file is not in a format that portackpt reads.
        OSError: The file cannot be read.

    Examples:
        >>> import portackpt, torch
        >>> def build():
        ...     model = torch.nn.Linear(4, 2)
        ...     optimizer = torch.optim.AdamW(model.parameters())
        ...     return {"model": model, "optimizer": optimizer, "step": 0}
        >>> first = build()
        >>> first["step"] = 3
        >>> portackpt.save(first, "run.h5")
        >>> run = build()
        >>> report = portackpt.restore(run, "run.h5")
        >>> run["step"]
        3
        >>> torch.equal(run["model"].weight, first["model"].weight)
        True

        To start a new model from a part of the checkpoint:

        >>> portackpt.restore(
        ...     {"encoder": torch.nn.Linear(4, 2)},
        ...     "run.h5",
        ...     select="model",
        ...     rename={"model": "encoder"},
        ... ).restored
        ['encoder/weight', 'encoder/bias']
    """
    f = streams.with_options(f, storage_options)
    base = streams.with_options(base, storage_options)
    ranks = ranks_for(collective, target)
    with ranks.call("restore", streams.name_of(f)), collector_paused():
        trust, placement = Trust(trusted, "leave it out with `select`"), Placement(device)
        options = Options(trust, placement, arrays=arrays_without_torch(), memory=Memory.ORDINARY)
        renaming, excluded = Renaming(rename), paths.Patterns("exclude", exclude)
        with open_file(f, verify=verify, foreign=foreign, cache=None, base=base) as file:
            policy = attributes is True, attributes is False
            editing = Edits(edits, target, renaming, ranks)

            def prepare(view: View) -> PreparedRestore:
                file.root, selection = view.root, None
                editing.apply(file)
                if select is not None or excluded:
                    selection = Selection(
                        file.root, select, excluded, renaming.new_path, file.ranks
                    )
                request = Request(
                    file, strict, *policy, selection, renaming, trust, ranks.count > 1
                )
                return PreparedRestore(target, request, options, view.undecided, editing)

            prepared = _for_this_rank(prepare, file, renaming, editing, *place_in(ranks))
            in_target = (visit.path for visit in walk(target))
            excluded.check_all_matched(itertools.chain(in_target, paths.of_all(file.ranks)))
            prepared.check(is_selection=select is not None, moves=device is not None, ranks=ranks)
            report = prepared.run(progress, ranks)
            if select is None:
                origins.note(f, "restored", target)
            placement.warn_of_fallback(file.name)
            return report


def _for_this_rank(
    prepare: Callable[[View], PreparedRestore],
    file: File,
    renaming: Renaming,
    edits: Edits,
    rank: int,
    count: int,
) -> PreparedRestore:
    """On as many ranks as saved, each takes its own tree, and from the others' what that lacks."""
    if len(file.ranks) != count:
        return prepare(views.united(file, rank))
    try:
        view = views.widened(file, rank, lambda _: False) if edits.joins_tensors else None
        prepared = prepare(view or views.own(file, rank))
    except MismatchError:  # `rename` may name what only another rank saved
        prepared = prepare(views.widened(file, rank, lambda path: renaming.new_path(path) != path))
    if not (missing := prepared.missing()):
        return prepared
    steps = (paths.canonical(path).split("/") for path in missing)
    wanted = {"/".join(each[: n + 1]) for each in steps for n in range(len(each))}
    return prepare(
        views.widened(file, rank, lambda p: paths.canonical(renaming.new_path(p)) in wanted)
    )


class PreparedRestore:
    """Make one, `check` it and `run` it. Only the last of these changes the target."""

    def __init__(
        self,
        target: Any,
        request: Request,
        options: Options,
        undecided: Sequence[PerRank] = (),
        edits: Edits | None = None,
    ) -> None:
        self._request, self._edits = request, edits
        self._target, self._file, self._placement = target, request.file, options.placement
        self._top = request.renaming.rearranged(Entry.top(request.file, request.selection), is_unit)
        self._ledger = Ledger(request)
        self._move: Callable[[], object] | None = None
        self.plan = make_plan(target, self._top, request, options.placement, self._ledger)
        self._execution = Execution(self.plan, request.file, options)
        self._ledger.close(self._top, self._execution.reads(), self.plan.existing.objects, target)
        refuse_undecided(undecided, target, request, self.plan, self._ledger)

    def missing(self) -> list[str]:
        return self._ledger.report.missing

    def check(self, *, is_selection: bool, moves: bool, ranks: Ranks = ALONE) -> None:
        """Raises for mismatches, for devices that cannot be used, and for what is not trusted."""
        target, placed = self._target, self.plan.meta_devices
        if self._edits:
            self._edits.account(self._request, self._ledger)
        is_blank = self._ledger.is_blank()
        if ranks.count > 1:
            is_blank = agree(ranks, self._file, self._ledger, self._execution.sharded_reads())
        if self._edits:
            self._edits.suggest(self._top, self._request, self._ledger)
        for text in advice_on_names(self._top, self._ledger.report):
            self._ledger.add(Advice(text))
        if is_blank:
            raise nothing_matches(self._top, target, self._ledger)
        if placed and not is_selection:
            _find_meta_arrays(target, placed, self._ledger)
        self._ledger.raise_if_unfit()
        if moves or placed:
            known = (path for path, _ in paths.walk(self._file.root))
            self._move = prepare_move(target, self._placement, placed, known)
        self._execution.check_trust()

    def run(self, progress: Progress, ranks: Ranks = ALONE) -> RestoreReport:
        report = self._ledger.report
        if missing := self._execution.run(self._move, progress, ranks.vote):
            report.missing += missing
            report.restored = [path for path in report.restored if path not in missing]
        return report


def _find_meta_arrays(target: Any, placed: Container[int], ledger: Ledger) -> None:
    """Some operations take a meta tensor without complaint, and compute garbage from it."""
    report = ledger.report
    named = {*report.missing, *report.mismatched, *report.restored}
    found = [v for v in walk(target) if isinstance(v.kind, Leaf) and v.kind.device(v.obj) == META]
    excused = {id(visit.obj) for visit in found if visit.path in named or id(visit.obj) in placed}
    remedy = (
        "a state dict lacks non-persistent buffers, so compute it before the restore or save the "
        "model itself instead of its state dict"
    )
    for visit in found:
        if id(visit.obj) not in excused:
            ledger.add(Lost(visit.path, NOTHING, "a meta tensor", remedy))
