"""The API reference is built from the docstrings, so each is complete and its example runs."""

import builtins
import dataclasses
import doctest
import importlib.util
import inspect
import os
import re
import sys
import tempfile
import types
from pathlib import Path

import pytest
from support.processes import in_fresh_process

import portackpt

ROOT = Path(__file__).parents[1]
# The public modules, each with the package that it needs.
QUICK = {"portackpt": "torch", "portackpt.distributed": "torch", "portackpt.testing": "torch"}
SLOW = {"portackpt.huggingface": "transformers", "portackpt.lightning": "lightning"}
MODULES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
# These have no error of their own, so they need no "Raises".
CANNOT_FAIL = {
    "Checkpoint.close",
    "Checkpoint.paths",
    "CheckpointManager.should_stop",
    "RNG",
    "RNG.apply",
    "RNG.state_dict",
    "Writer.discard",
}
TERMINAL_WIDTH = 80


def imported(module):
    pytest.importorskip((QUICK | SLOW)[module])
    return importlib.import_module(module)


def pinned_names(module):
    """Such as "save", "Writer" and "Writer.add". test_public_api.py keeps the list complete."""
    section = (ROOT / "tests/public_api.txt").read_text().partition(f"[{module}]\n")[2]
    names = re.findall(r"^(?:class )?([\w.]+)", section.partition("\n\n")[0], re.MULTILINE)
    return list(dict.fromkeys(names))


def documented(module):
    """What has a docstring of its own, by name. A field is described in that of its class."""
    found = {}
    for name in pinned_names(module.__name__):
        owner, _, member = name.partition(".")
        value = vars(getattr(module, owner)).get(member) if member else getattr(module, owner)
        if callable(value) or isinstance(value, property):
            found[name] = value
    return found


def section(value, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", text_of(value) + "\n", re.MULTILINE)
    return found[1] if found else ""


def entries(value, title):
    return re.findall(r"^    \**(\w+): \S", section(value, title), re.MULTILINE)


def text_of(value):
    return inspect.cleandoc(value.__doc__ or "")


def is_record(value):
    """A class that calls return and users never make, such as `Stats`."""
    return dataclasses.is_dataclass(value) and bool(section(value, "Attributes"))


def arguments(value):
    function = vars(value).get("__init__") if isinstance(value, type) else value
    if is_record(value) or not inspect.isfunction(function):
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


def faults_of(name, value):
    summary, *rest = text_of(value).splitlines() or [""]
    if not summary.endswith(".") or any(rest[:1]):
        yield "does not start with a summary of one line"
    if "__" in name:
        return
    if (listed := entries(value, "Args")) != arguments(value):
        yield f"describes the arguments {listed}, but has {arguments(value)}"
    returns = inspect.isfunction(value) and inspect.signature(value).return_annotation != "None"
    if returns != bool(section(value, "Returns")):
        yield "needs a Returns if it has a result, and only then"
    is_error = isinstance(value, type) and issubclass(value, Exception)
    is_passive = is_error or is_record(value) or isinstance(value, property)
    can_fail = not (is_passive or name in CANNOT_FAIL)
    if can_fail != bool(errors := entries(value, "Raises")):
        yield "needs a Raises if it can fail, and only then"
    for error in set(errors) - {*portackpt.__all__, *vars(builtins)}:
        yield f"raises {error}, which does not exist"
    example = section(value, "Examples")
    if ">>>" not in example or not (is_record(value) or name.split(".")[-1] in example):
        yield "has no example that uses it"
    indent = 8 if "." in name else 4  # as help() prints it
    if max(map(len, [summary, *rest])) + indent > TERMINAL_WIDTH:
        yield "is too wide for a terminal"


@pytest.mark.parametrize("name", MODULES)
def test_each_public_name_has_its_arguments_result_errors_and_an_example(name):
    found = documented(module := imported(name))
    faults = [f"{each} {fault}" for each in found for fault in faults_of(each, found[each])]
    for each in set(pinned_names(name)) - found.keys():
        owner, field = each.split(".")
        cls = getattr(module, owner)
        if field not in entries(cls, "Attributes") + entries(cls, "Args"):
            faults.append(f"{each} is not described in the docstring of its class")
    assert not faults, "\n".join(faults)


def run_examples(name, folder):
    """Each runs as a program of its own would: in an empty folder, with nothing imported."""
    module, report = importlib.import_module(name), []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for each, value in {name: module, **documented(module)}.items():
        os.chdir(tempfile.mkdtemp(dir=folder))
        test = doctest.DocTestParser().get_doctest(text_of(value), {}, each, None, 0)
        program = sys.modules["example"] = types.ModuleType("example")
        test.globs = vars(program)
        runner.run(test, out=report.append, clear_globs=False)
    return runner.tries, "".join(report)


@pytest.mark.unjudged
@pytest.mark.parametrize("name", MODULES)
def test_the_examples_give_what_they_show(name, tmp_path):
    if importlib.util.find_spec(package := (QUICK | SLOW)[name]) is None:
        pytest.skip(f"{package} is not installed")
    statements, failures = in_fresh_process(run_examples, name, tmp_path)
    assert statements
    assert not failures, failures


@pytest.mark.parametrize("name", [*QUICK, *SLOW])
def test_the_reference_shows_each_public_name_once(name):
    page = (ROOT / "docs/reference/api.md").read_text()
    shown = re.findall(rf"^::: {re.escape(name)}\.(\w+)$", page, re.MULTILINE)
    assert sorted(shown) == sorted(each for each in pinned_names(name) if "." not in each)
