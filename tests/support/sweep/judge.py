"""The verdict on one case. A case is a function that returns a new tree and its step."""

import itertools
import random
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch

import portackpt
from portackpt import testing
from support.sweep import agents, models, optimizers

COUNTED = ("exact", "refused", "wrong")
STEPS = 4
_FAMILIES = {
    "torch": optimizers.of_torch,
    "pytorch_optimizer": optimizers.of_pytorch_optimizer,
    "transformers": models.of_transformers,
    "timm": models.of_timm,
    "diffusers": models.of_diffusers,
    "peft": models.of_peft,
    "vq": models.of_vector_quantize,
    "sb3": agents.of_stable_baselines,
}


def all_cases(is_wanted):
    """By "family/name". Only the libraries of the wanted families are imported."""
    return {
        f"{family}/{name}": case
        for family, find in _FAMILIES.items()
        if is_wanted(family)
        for name, case in find().items()
    }


def judge(case):
    """One of COUNTED, "untrainable" or "nondeterministic"; and the details, or any warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", portackpt.PortackptWarning)
        verdict, detail = _resume(case)
        if verdict != "exact":
            verdict, detail = _fault_of_its_own(case) or (verdict, detail)
    said = dict.fromkeys(f"warning: {each.message}" for each in caught)
    return verdict, "\n".join(filter(None, [detail, *said]))


def _functions(case, seeds):
    """`build` and `step`. Each build takes the next seed, so that nothing is right by chance."""
    steps = {}

    def build():
        seed = next(seeds)
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        tree, step = case()
        tree["rng"] = portackpt.RNG()
        steps[id(tree)] = step
        return tree

    return build, lambda tree: steps[id(tree)](tree)


def _resume(case):
    try:
        testing.assert_resumes(*_functions(case, itertools.count()), STEPS)
    except portackpt.Error as error:
        return "wrong" if "partly restored" in str(error) else "refused", str(error)
    except Exception as error:
        is_verdict = "never stopped" in str(error)
        return "wrong", str(error).rpartition("\n")[0] if is_verdict else traceback.format_exc(-4)
    return "exact", ""


def _fault_of_its_own(case):
    """Two runs from one seed, neither of them restored, have to agree."""
    build, step = _functions(case, itertools.repeat(0))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("first.h5", "second.h5")]
        for file in files:
            try:
                tree = build()
                results = [step(tree) for _ in range(2 * STEPS)]
            except Exception as error:
                return "untrainable", f"{type(error).__name__}: {error}"[:300]
            try:
                portackpt.save({**tree, "results": results}, file, fsync=False)
            except portackpt.Error:
                return None
        changes = testing._changes(*files)
    return ("nondeterministic", "\n".join(map(str, changes[:3]))) if changes else None
