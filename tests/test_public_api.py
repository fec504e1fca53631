"""Every line of public_api.txt is a promise. Lines may be added, but never changed or removed.

The one change that breaks nobody is a new argument or field with a default. Any other needs an
upgrade step in the changelog.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import pkgutil
import re
from pathlib import Path

import pytest

import portackpt
from portackpt.__main__ import main

ROOT = Path(__file__).parents[1]
# The public modules, and what each needs.
PUBLIC = {
    "distributed": "torch",
    "huggingface": "transformers",
    "lightning": "lightning",
    "testing": "torch",
}
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__len__", "__contains__", "__getitem__"}


def pinned(section):
    sections = re.split(r"^\[(.+)\]\n", (ROOT / "tests/public_api.txt").read_text(), flags=re.M)
    return sections[sections.index(section) + 1].strip().splitlines()


def signature(function):
    """Without annotations, which callers do not depend on."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return text.replace("Ellipsis", "...").replace("'", '"')


def describe_class(name, cls):
    """What overrides a method of torch's or Lightning's has their contract, so it is left out."""
    yield f"class {name}({', '.join(dict.fromkeys(base.__name__ for base in cls.__bases__))})"
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    elif "__init__" in vars(cls):
        yield name + signature(cls)
    for member, value in sorted(vars(cls).items()):
        is_own = not any(hasattr(base, member) for base in cls.__bases__)
        if member in PROTOCOLS or (
            member[0] != "_" and isinstance(value, (property, type(None), tuple))
        ):
            yield f"{name}.{member}"
        elif member[0] != "_" and is_own and callable(getattr(cls, member)):
            yield f"{name}.{member}{re.sub(r'self(, )?', '', signature(value))}"


def describe_module(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield from (
            describe_class(name, value) if isinstance(value, type) else [name + signature(value)]
        )


def describe_c():
    header = (ROOT / "csrc/include/portackpt/portackpt.h").read_text()
    body = re.sub(r"/\*.*?\*/|^#.*?$|extern \"C\" \{", "", header, flags=re.DOTALL | re.MULTILINE)
    return [" ".join(found.split()) for found in re.findall(r"\w[^;{]*(?:\{[^}]*\}[^;]*)?;", body)]


def describe_command():
    for command in ("", "inspect", "verify", "diff", "convert"):
        with contextlib.redirect_stdout(io.StringIO()) as shown, pytest.raises(SystemExit):
            main([*command.split(), "--help"])
        usage = shown.getvalue().partition("\n\n")[0]
        yield " ".join(re.sub(r"\x1b\[[0-9;]*m", "", usage).split()[1:])


def test_no_other_module_is_public():
    found = [module.name for module in pkgutil.iter_modules(portackpt.__path__)]
    assert [name for name in found if name[0] != "_"] == list(PUBLIC)


@pytest.mark.parametrize("name", ["portackpt", *(f"portackpt.{name}" for name in PUBLIC)])
def test_python_names_and_signatures_are_as_pinned(name):
    pytest.importorskip(PUBLIC.get(name.partition(".")[2], "torch"))
    module = importlib.import_module(name)
    assert list(describe_module(module)) == pinned(name)


def test_c_declarations_are_as_pinned():
    assert describe_c() == pinned("portackpt.h")


def test_the_commands_arguments_are_as_pinned():
    assert list(describe_command()) == pinned("command")
