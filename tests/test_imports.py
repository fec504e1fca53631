"""No module imports itself by way of others, even inside a function or only for annotations."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

pytestmark = pytest.mark.unjudged


def imported_names(source, package):
    """Each is a module, or something in one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def import_graph(folder):
    files = {
        ".".join(file.relative_to(folder.parent).with_suffix("").parts): file
        for file in folder.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in files}
    extension = f"{folder.name}._core"
    graph = {}
    for name, file in files.items():
        names = set(imported_names(file.read_bytes(), name.rpartition(".")[0])) - {extension}
        homes = {each if each in modules else each.rpartition(".")[0] for each in names}
        graph[name.removesuffix(".__init__")] = homes & modules
    return graph


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_the_package_has_no_import_cycle():
    graph = import_graph(Path(importlib.util.find_spec("portackpt").origin).parent)
    assert "portackpt._format.file" in graph["portackpt._load.api"]
    assert cycle_in(graph) == []


def test_a_cycle_through_a_function_and_an_annotation_is_found(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/a.py").write_text("from . import b")
    (tmp_path / "shop/b.py").write_text("def f():\n    import shop.c")
    (tmp_path / "shop/c.py").write_text("if TYPE_CHECKING:\n    from .a import Thing")
    assert set(cycle_in(import_graph(tmp_path / "shop"))) == {"shop.a", "shop.b", "shop.c"}
