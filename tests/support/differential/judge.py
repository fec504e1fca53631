"""Restores a case's twin, and compares it with a twin that torch alone restored."""

import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import portackpt

from .attributes import takes_attributes
from .run import Run

FURTHER_STEPS = 2


@dataclass
class Failure(Exception):
    kind: str
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.detail}"


def differences(expected, actual, path=""):
    """The paths at which two trees differ in type, shape or any bit."""
    if type(expected) is not type(actual):
        yield f"{path} ({type(actual).__name__} for {type(expected).__name__})"
    elif isinstance(expected, dict | list | tuple):
        if not isinstance(expected, dict):
            expected, actual = dict(enumerate(expected)), dict(enumerate(actual))
        yield from (f"{path}/{key} (missing)" for key in expected if key not in actual)
        yield from (f"{path}/{key} (extra)" for key in actual if key not in expected)
        for key in expected:
            if key in actual:
                yield from differences(expected[key], actual[key], f"{path}/{key}")
    elif _bits(expected) != _bits(actual):
        yield path


def _bits(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().clone().numpy()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value


def _compare(kind, expected, actual):
    if found := list(differences(expected, actual)):
        more = f" and {len(found) - 4} more" if found[4:] else ""
        raise Failure(kind, ", ".join(found[:4]) + more)


def _check_canaries(run):
    now = {name: value for name, (value, _) in run.canaries.items()}
    _compare("canary changed", {name: copy for name, (_, copy) in run.canaries.items()}, now)


def _addresses(run):
    return {name: (id(find()), find().data_ptr()) for name, find in run.in_place.items()}


def _call(name, function):
    """Errors and warnings are both failures."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function()
        except Exception as error:
            raise Failure(f"{name} raised {type(error).__name__}", str(error)) from error
    for warning in caught:
        if warning.category is not ResourceWarning:  # may be about anything that was collected
            raise Failure(f"{name} warned", str(warning.message))
    return result


def _twin(case, folder):
    twin = Run(case, folder, is_twin=True)
    twin.train(twin.pick("twin's steps", [0, 0, 1, 4]))
    for part in twin.parts:
        part.before_restore()
    return twin


def _go_on(run):
    run.train(FURTHER_STEPS, side="saved")
    return run.values()


def _reference(saved, folder):
    """The right values after a restore and after further steps.

    They are checked against the saved run's own, so a fault of the generator is named as one.
    """
    stream = torch.get_rng_state()
    reference = _twin(saved.case, folder)
    reference.take(saved)
    results = []
    for run in (saved, reference):
        torch.set_rng_state(stream)
        results.append([run.values(), _go_on(run)])
    inexact = {part.name for part in saved.parts if not part.is_exact}
    own, taken = ([{k: v[k] for k in v if k not in inexact} for v in pair] for pair in results)
    _compare("bad case", own, taken)
    _check_canaries(reference)
    return results[1]


def _check_refusal(twin, file, options):
    before = twin.values()
    try:
        portackpt.restore(twin.tree, file, **options)
    except portackpt.MismatchError:
        _compare("a refusal changed the run", before, twin.values())
    else:
        raise Failure("not refused", ", ".join(twin.unexplained))


def check(case):
    """Raises a `Failure` unless the case restores cleanly and goes on bit for bit."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "run.h5"
        saved = Run(case, folder, is_twin=False)
        saved.train(saved.pick("saved steps", [1, 2, 3]))
        before = saved.values()
        _call("save", lambda: portackpt.save(saved.tree, file, fsync=False))
        _compare("save changed the run", before, saved.values())
        restored, continued = _reference(saved, folder)

        twin = _twin(case, folder)
        addresses = _addresses(twin)
        options = {"rename": twin.rename} if twin.rename else {}
        if takes_attributes(case):
            options["attributes"] = True
        if twin.unexplained:
            _check_refusal(twin, file, options)
            options["exclude"] = twin.unexplained
        _call("restore", lambda: portackpt.restore(twin.tree, file, **options))
        _check_canaries(twin)
        _compare("wrong values", restored, _call("reading back", twin.values))
        _compare("not filled in place", addresses, _addresses(twin))
        _compare("training diverged", continued, _call("training", lambda: _go_on(twin)))
        _check_canaries(twin)


def verdict(case):
    """The kind of failure and its detail, or None."""
    try:
        check(case)
    except Failure as failure:
        return failure.kind, failure.detail
    except Exception:
        return "bad case", traceback.format_exc()
    return None


def describe(case):
    """The features of a case, and the choices within them."""
    with tempfile.TemporaryDirectory() as folder:
        choices = _twin(case, folder).choices
    return f"{' '.join(case.features)} ({', '.join(f'{k}: {v}' for k, v in choices.items())})"
