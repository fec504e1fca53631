"""A run that is saved halfway, beside one that resumes from the file in a fresh process."""

import contextlib
import hashlib
import warnings

import numpy as np
import pytest
import torch

import portackpt
from support.trees import bits

BEFORE, AFTER = range(3), range(3, 7)


class Run:
    """Subclasses take `order` and `seed`, build `self.tree`, and define `step(number)`."""

    def outcome(self):
        """A dict of the tensors, arrays and numbers by which two runs are compared."""
        return self.tree["model"].state_dict()

    def advance(self, steps):
        results = [self.step(number) for number in steps]
        return {name: _digest(value) for name, value in {**self.outcome(), "": results}.items()}

    @classmethod
    def saved(cls, file, **settings):
        """The outcome of a run that saves to `file` and never stops."""
        run = cls("ab", 0, **settings)
        run.advance(BEFORE)
        portackpt.save(run.tree, file)
        return run.advance(AFTER)

    @classmethod
    def resumed(cls, file, order="ba", warns=None, options=None, **settings):
        """The outcome of a run with other weights that restores `file`, with `options`."""
        run = cls(order, 9, **settings)
        with one_warning(warns) if warns else contextlib.nullcontext():
            portackpt.restore(run.tree, file, **(options or {}))
        return run.advance(AFTER)


def _digest(value):
    if not isinstance(value, (torch.Tensor, np.ndarray)):
        return value
    data = bits(value) if isinstance(value, torch.Tensor) else value.tobytes()
    return str(value.dtype), tuple(value.shape), hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def one_warning(*parts):
    """Exactly one PortackptWarning is given, and it contains each of `parts`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", portackpt.PortackptWarning)
        yield
    ours = [str(w.message) for w in caught if issubclass(w.category, portackpt.PortackptWarning)]
    assert len(ours) == 1, f"expected one warning but got {ours}"
    assert all(part in ours[0] for part in parts), f"{ours[0]!r} lacks one of {parts}"


def refused():
    return pytest.raises((portackpt.MismatchError, portackpt.UnsupportedError))


def lists(report, path):
    """Whether `differences` names `path` or something below it."""
    return any(f"{each.path}/".startswith(f"{path}/") for each in report.differences)


def descend(optimizer, loss, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(loss)
    optimizer.step()
    return loss.item()
