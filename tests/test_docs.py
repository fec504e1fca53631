import importlib.util
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from support.processes import in_fresh_process, run_python

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted(ROOT.glob("spec/**/*.md"))]
# A reader runs these as they stand, and again without clearing the folder.
RUN_TWICE = {PAGES[0], *(page for page in MANUAL if page.parent.name in ("recipes", "tutorial"))}
# A page whose examples import one of these runs with the slow tests.
_LIBRARIES = (ROOT / "tests/backends/libraries/requirements.txt").read_text()
OPTIONAL = {
    "lightning",
    "transformers",
    *re.findall(r"^\w+", _LIBRARIES.replace("-", "_"), re.MULTILINE),
}


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_in(folder, examples):
    """Raises what an example raises. Their own assertions say what the page claims."""
    os.chdir(folder)
    module = sys.modules["example"] = types.ModuleType("example")
    for example in examples:
        exec(example, vars(module))
    return set(vars(module))


def optional_imports(page):
    imported = re.findall(r"^(?:import|from) (\w+)", "\n".join(examples_of(page)), re.MULTILINE)
    return sorted(OPTIONAL.intersection(imported))


def marks(page):
    return [pytest.mark.slow] if optional_imports(page) else []


@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=marks(p)) for p in PAGES if examples_of(p)]
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    for package in optional_imports(page):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    for _ in range(2 if page in RUN_TWICE else 1):
        assert {"torch", "portackpt"} & in_fresh_process(run_in, tmp_path, examples_of(page))


@pytest.mark.slow
@pytest.mark.unjudged
def test_the_recipe_for_many_ranks_goes_from_one_process_to_three_and_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, export = examples_of(ROOT / "docs/recipes/many-ranks.md")
    Path("train.py").write_text(script + "torch.save(torch.rand(4), f'drawn-{rank}.pt')")
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=3"

    assert run_python("train.py").stdout == "Trained epochs 1 to 2 on 1 ranks\n"
    printed = run_python(*torchrun.split(), "train.py", env={"GLOO_SOCKET_IFNAME": "lo"}).stdout
    assert printed.endswith("Trained epochs 3 to 4 on 3 ranks\n")
    assert len({tuple(torch.load(f"drawn-{rank}.pt").tolist()) for rank in range(3)}) == 3
    in_fresh_process(run_in, tmp_path, [export])
    assert run_python("train.py").stdout == "Trained epochs 5 to 6 on 1 ranks\n"


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/[\w/-]+\.md)\)", PAGES[0].read_text().partition("## Manual")[2])
    assert sorted(ROOT / page for page in listed) == MANUAL
