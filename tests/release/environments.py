"""Other Pythons and torches, from conda-forge's small CPU builds."""

import re
from typing import NamedTuple

from native.builds import ROOT, run
from support.outside import need_program

TEST_TOOLS = [
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "lightning",
    "s3fs",
    "huggingface_hub",
    "safetensors",
]
TRANSFORMERS = ("transformers>=5.27,<6", "accelerate")


class Environment(NamedTuple):
    python: str
    torch: str
    packages: tuple[str, ...] = ()

    def __str__(self):
        return f"python{self.python}-torch{self.torch}"


def oldest_declared():
    """Every dependency but torch, pinned to its lower bound in pyproject.toml."""
    declared = re.search(
        r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    bounds = [requirement.split(">=") for requirement in re.findall(r'"(.+?)"', declared[1])]
    return tuple(f"{name}=={version}" for name, version in bounds if name != "torch")


ENVIRONMENTS = [
    Environment("3.10", "2.6", oldest_declared()),
    Environment("3.13", "2.14", TRANSFORMERS),
    Environment("3.14", "2.10", TRANSFORMERS),
]


def install(environment, sdist):
    """Its interpreter. The environment is kept in the checkout for the next run."""
    prefix = ROOT / "build/versions" / str(environment)
    if not (prefix / "bin/python").exists():
        wanted = [f"python={environment.python}", f"pytorch={environment.torch}=cpu*", "pip"]
        mamba = need_program("micromamba")
        run(mamba, "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", *wanted)
    pip = [prefix / "bin/python", "-m", "pip", "install"]
    run(*pip, *TEST_TOOLS, *environment.packages, sdist)
    return prefix / "bin/python"
