"""Samples that need an optional package. Those of the package `x` are in `with_x.py`.

Such a module has `SAMPLES`, and may have these:

- `TEXTS`, more values to put in files;
- `IMPORTS`, other packages that import parts of themselves on first use;
- `SURVIVES_A_FORK = False`, to have the cases run in the campaign's own process;
- `check(obj)`, which raises if a loaded object is unsound, and returns whether it is the library's.
  The insides of such an object are not examined.
"""

import importlib
import importlib.util
from pathlib import Path


def installed():
    names = (path.stem.removeprefix("with_") for path in Path(__file__).parent.glob("with_*.py"))
    return sorted(name for name in names if importlib.util.find_spec(name))


def _gathered(packages, name):
    modules = (importlib.import_module(f"{__package__}.with_{each}") for each in packages)
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def samples_of(packages):
    return [make for each in _gathered(packages, "SAMPLES") for make in each]


def texts_of(packages):
    return [text for each in _gathered(packages, "TEXTS") for text in each]


def imports_of(packages):
    return [*packages, *(name for each in _gathered(packages, "IMPORTS") for name in each)]


def survive_a_fork(packages):
    return all(_gathered(packages, "SURVIVES_A_FORK"))


def check(packages, obj):
    return any(each(obj) for each in _gathered(packages, "check"))
