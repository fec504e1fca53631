"""A check for your own test suite: does this run go on exactly from a checkpoint?"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._api.collective import ranks_for
from ._api.restore import restore
from ._api.save import save
from ._engine.walk import walk
from ._file import paths
from ._formats import open_file
from ._printable import listed
from ._storage.ranks import Ranks
from ._tools.diff.api import compare
from ._tools.diff.trees import Change

__all__ = ["assert_resumes"]

_SHOWN = 10
# An optimizer gains the first when it loads a state. The second describes the process that saved.
_NO_STATE = ("defaults/differentiable", ".marks")


def assert_resumes(build: Callable[[], Any], step: Callable[[Any], Any], steps: int = 3) -> None:
    """Check that a restored run goes on exactly like one that never stopped.

    The check builds a run, steps it, saves it and steps it further. It then
    builds a second run, restores it with default settings, and steps it too.
    After each of those steps, the two trees and the two values that `step`
    returned must have the same bits. This finds state that is outside the tree,
    such as a counter in a closure, or a global random stream when the tree has
    no `RNG()`.

    Args:
        build: Returns a new tree, such as a dict with a model, an optimizer and
            an `RNG()`.
        step: Advances a tree by one step. It may return anything that can be
            saved, such as the loss. It must be deterministic, so keep the time
            of day out of the tree.
        steps: How many steps come before the save, and how many are compared
            after it.

    Raises:
        AssertionError: The runs differ, and the message names the first paths
            that do. It is also raised if the check would prove nothing, because
            the steps change nothing or both builds share an object that the
            steps change. Errors of `save` and `restore` pass through.
        ValueError: `steps` is less than 1.

    Examples:
        >>> import portackpt.testing, torch
        >>> def build():
        ...     model = torch.nn.Linear(4, 1)
        ...     adam = torch.optim.Adam(model.parameters())
        ...     return {"model": model, "adam": adam, "rng": portackpt.RNG()}
        >>> def step(run):
        ...     run["adam"].zero_grad()
        ...     loss = run["model"](torch.randn(8, 4)).square().mean()
        ...     loss.backward()
        ...     run["adam"].step()
        ...     return loss
        >>> portackpt.testing.assert_resumes(build, step)
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    if steps < 1:
        raise ValueError(f"`steps` must be at least 1, not {steps}")
    original = build()
    ranks = ranks_for(None, original)  # the ranks of a sharded run share rank 0's folder
    with tempfile.TemporaryDirectory(prefix="portackpt-") as name, ranks.call("assert_resumes"):
        folder = Path(ranks.agree(name, lambda names: names[0]))
        for _ in range(steps):
            step(original)
        save(original, checkpoint := folder / "checkpoint.h5", fsync=False)
        expected = [_step_and_save(step, original, folder / str(n), ranks) for n in range(steps)]
        moved = {change.path for tree, _ in expected for change in _changes(checkpoint, tree)}

        resumed = build()
        old = {id(visit.obj): visit.obj for visit in walk(original) if visit.kind.mutable}
        if shared := [v.path for v in walk(resumed) if v.path in moved and id(v.obj) in old]:
            raise AssertionError(
                f"both builds have the same object at {listed(shared, 3)}, so a resume would prove "
                "nothing; make it inside `build`"
            )
        restore(resumed, checkpoint)
        for number, files in enumerate(expected, 1):
            actual = _step_and_save(step, resumed, folder / "resumed", ranks)
            if changes := [c for pair in zip(files, actual, strict=True) for c in _changes(*pair)]:
                raise AssertionError(_explained(changes, number))
        if not moved:
            raise AssertionError(
                "the steps changed nothing in the tree, so a resume proves nothing; have `build` "
                "return the objects that `step` changes"
            )


def _step_and_save(
    step: Callable[[Any], Any], tree: Any, stem: Path, ranks: Ranks
) -> tuple[Path, Path]:
    """The result is saved at once, since a later step may change it in place."""
    files = stem.with_suffix(".tree.h5"), stem.with_suffix(".result.h5")
    save({"step()": step(tree)}, files[1], fsync=False, collective=ranks)
    save(tree, files[0], fsync=False)
    return files


def _changes(old: Path, new: Path) -> list[Change]:
    """By the paths that users know. A difference in layout that matters shows in the values too."""
    with open_file(old) as first, open_file(new) as second:
        found = [change for change in compare(first, second) if not change.is_layout]
    known = dict.fromkeys(each._replace(path=paths.logical(each.path)) for each in found)
    return [each for each in known if not each.path.endswith(_NO_STATE)]


def _explained(changes: list[Change], number: int) -> str:
    more = [f"and {len(changes) - _SHOWN:,} more"] if changes[_SHOWN:] else []
    lines = "".join(f"\n  {line}" for line in [*changes[:_SHOWN], *more])
    return (
        f"in step {number} after the restore, the resumed run differs from the one that never "
        f"stopped (never stopped -> resumed):{lines}\n"
        "Put everything that `step` depends on in the tree, with an RNG() for the global streams."
    )
