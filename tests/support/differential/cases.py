"""From a seed to the features of a run."""

import random
from dataclasses import dataclass, replace

from . import attributes, containers, load_code, optimizers, stateful

# Features that add something to a run.
PARTS = attributes.PARTS | containers.PARTS | load_code.PARTS | optimizers.PARTS | stateful.PARTS
# Features that change its model, its optimizer or the call of restore, with their probabilities.
CHANGES = {
    "reorder": 0.5,
    "tie": 0.25,
    "rename-layer": 0.2,
    "rename-model": 0.15,
    "data-parallel": 0.2,
    "frozen": 0.15,
    "dropout": 0.15,
    "tensor-lr": 0.2,
    "scheduler": 0.2,
    "held-optimizer": 0.2,
    "take-attributes": 0.2,
}


@dataclass(frozen=True)
class Case:
    seed: int
    features: tuple

    def pick(self, question, options):
        """Depends on no other choice, so dropping a feature leaves the rest as it was."""
        return random.Random(f"{self.seed}/{question}").choice(options)

    def without(self, feature):
        return replace(self, features=tuple(f for f in self.features if f != feature))


def generate(seed):
    rng = random.Random(seed)
    features = rng.sample(sorted(PARTS), rng.randint(1, 5))
    features += [name for name, chance in CHANGES.items() if rng.random() < chance]
    if rng.random() < 0.35:
        features.append(rng.choice(sorted(optimizers.WRAPPERS)))
    return Case(seed, tuple(features))
