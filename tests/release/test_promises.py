"""A release's files open whole, and its programs run unchanged. It is built from git history."""

import os
import re
import shlex
import subprocess
import sys
import textwrap

import pytest
import torch
from native.builds import ROOT, build, build_library, run
from native.consuming import assert_gives_pythons_scores
from native.runs import saved_by_two_ranks
from release import old_files
from support.outside import need_program

import portackpt

RELEASES = ["272cdb0", "e65c5e7"]  # each release adds its commit

pytestmark = [pytest.mark.unjudged, pytest.mark.parametrize("source", RELEASES, indirect=True)]


@pytest.fixture(scope="module")
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", request.param])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="module")
def released(source):
    """The search path under which `portackpt` is the release."""
    run(sys.executable, "setup.py", "build_ext", "--inplace", folder=source)
    return os.pathsep.join(map(str, (source, ROOT / "tests")))


@pytest.fixture(scope="module")
def library():
    return build_library("native")


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_its_files_open_whole(source, released, tmp_path):
    assert python(old_files.__file__, "save", tmp_path, PYTHONPATH=released).strip() == str(source)
    assert python(old_files.__file__, "check", tmp_path).strip() == str(ROOT)


def test_it_refuses_a_collective_checkpoint_by_name_and_opens_the_merged_file(
    source, released, tmp_path
):
    state = saved_by_two_ranks(tmp_path / "ranks")
    portackpt.convert(tmp_path / "ranks", tmp_path / "merged.h5")
    code = """
        import sys, torch, portackpt
        portackpt.verify(sys.argv[1])
        target = {"model": (model := torch.nn.Linear(40, 50)), "tied": model.weight, "step": 0}
        portackpt.restore(target | {"own": torch.ones(30).long()}, sys.argv[1])
        print(model.weight.tolist() == portackpt.load(sys.argv[1])["tied"].tolist())
        print(model.weight.tolist())
    """
    options = {"folder": tmp_path, "PYTHONPATH": released}
    refusal = python("-c", code := textwrap.dedent(code), "ranks", status=1, **options)
    assert re.search("UnsupportedError: .*features that this library lacks: ranks", refusal)
    assert python("-c", code, "merged.h5", **options) == f"True\n{state['weight'].tolist()}\n"


def test_it_refuses_compression_and_deltas_by_name(source, released, tmp_path):
    portackpt.save({"w": (weights := torch.zeros(10_000))}, tmp_path / "base.h5")
    portackpt.save({"w": weights}, tmp_path / "compression.h5", compress=True)
    weights[7] = 1
    portackpt.save({"w": weights}, tmp_path / "deltas.h5", base=tmp_path / "base.h5", compress=True)
    code = "import sys, portackpt; portackpt.load(sys.argv[1])"
    for feature in ("compression", "deltas"):
        refusal = python(
            "-c", code, f"{feature}.h5", status=1, folder=tmp_path, PYTHONPATH=released
        )
        assert re.search(f"UnsupportedError: .*this library lacks:( base)? {feature};", refusal)


def test_its_shards_of_two_ranks_resume_on_three(source, released, tmp_path):
    # As Python shuts down, gloo's threads now and then abort it, also with torch's own storage.
    program = tmp_path / "fsdp.py"
    program.write_text((source / "examples/fsdp.py").read_text() + "import os; os._exit(0)\n")

    def train(ranks, steps, **environment):
        launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        python(*launch, program, tmp_path / "run", "--steps", steps, **environment)
        return portackpt.load(tmp_path / "run")["step"]

    assert train(2, 2, PYTHONPATH=released) == 2
    assert train(3, 4) == 4


def test_the_python_of_its_manual_runs(source, tmp_path):
    pages = [source / "README.md", *source.glob("docs/**/*.md")]
    programs = {page.stem: code for page in pages if (code := "\n".join(blocks(page, "python")))}
    assert len(programs) > 10
    for name, code in programs.items():
        (folder := tmp_path / name).mkdir()
        (folder / "example.py").write_text(code)
        python("example.py", folder=folder)


def test_the_commands_of_its_manual_run(source, tmp_path):
    """Each ends with 0, unless the page shows a difference or an error after it."""
    pages = [page for page in source.glob("docs/**/*.md") if "\n$ portackpt " in page.read_text()]
    assert pages
    for page in pages:
        (folder := tmp_path / page.stem).mkdir()
        text = page.read_text()
        before = re.findall(r"```python\n(.*?)```", text.rpartition("\n$ portackpt ")[0], re.DOTALL)
        python("-c", "\n".join(before), folder=folder)
        for command, shown in re.findall(r"(?ms)^\$ portackpt (.*?)\n(.*?)^(?=\$ |```)", text):
            status = int(command.startswith("diff") or "portackpt: error" in shown)
            python("-m", "portackpt", *shlex.split(command), folder=folder, status=status)


@pytest.mark.parametrize("name", ["demo", "warm_start", "managed_training", "lightning_fine_tune"])
def test_its_python_examples_run(source, name, tmp_path):
    arguments = [] if name in ("demo", "warm_start") else [tmp_path / "run"]
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path / "empty"}
    assert python(source / f"examples/{name}.py", *arguments, folder=tmp_path, **offline)


def test_its_cpp_examples_build_and_run(source, tmp_path, file):
    ours = python("-m", "portackpt", "--cmake-dir").strip()
    settings = {"portackpt_DIR": ours, "CMAKE_PREFIX_PATH": torch.utils.cmake_prefix_path}
    built = build(source / "examples/cpp", tmp_path / "built", **settings)
    python(source / "examples/cpp/train.py", file)
    assert_gives_pythons_scores(built / "classify", file)
    run(built / "resume", file, tmp_path / "later.h5", 5)
    assert portackpt.open(tmp_path / "later.h5")["step"] == portackpt.open(file)["step"] + 5


def test_the_c_of_its_manual_runs(source, library, tmp_path):
    [page] = source.glob("docs/**/cpp.md")
    code, close = blocks(page, "c")[0], "portackpt_reader_close"
    code = code if "use(" in code else code.replace(close, f"use(data, 0, 0); {close}")
    (tmp_path / "main.c").write_text(
        "#include <stdio.h>\n#include <portackpt/portackpt.h>\n"
        '#define use(data, shape, rank) printf("%g", *(const float*)data)\n'
        f"int main(void) {{ {code} }}"
    )
    # With the release's header, as a program that was built then and is linked anew.
    options = [f"-I{source}/csrc/include", f"-L{library}", "-lportackpt_c", "-omain"]
    run(need_program("cc"), "main.c", *options, folder=tmp_path)
    portackpt.save({"net": {"w": torch.full((2,), 3.0)}}, tmp_path / "run.h5")
    assert run(tmp_path / "main", folder=tmp_path, LD_LIBRARY_PATH=library) == "3"


def test_its_julia_programs_run(source, library, file):
    julia = [need_program("julia"), "--startup-file=no", "-O0", f"--project={ROOT / 'julia'}"]
    shared = {"PORTACKPT_LIBRARY": library / "libportackpt_c"}
    tests = source / "julia/test/runtests.jl"
    # Julia opens those files now, which the current tests check.
    refusal = r'(?ms)^( *)@testset "an incremental file is refused by name".*?^\1end$'
    tests.write_text(re.sub(refusal, "", tests.read_text()))
    assert "Test Summary" in run(*julia, tests, **shared)
    run(*julia, source / "julia/examples/train.jl", file, 5, **shared)
    portackpt.verify(file)
