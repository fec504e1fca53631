import re
import shutil
import sys

import pytest
import torch
from native import samples
from native.builds import ROOT, build, run
from support import judge
from support.outside import need_program
from support.trees import assert_same

import portackpt
from spec import spec_reader

CONSUMER = ROOT / "tests/native/consumer"


@pytest.fixture(scope="module")
def classify(installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    return build(ROOT / "examples/cpp", folder, CMAKE_PREFIX_PATH=installed) / "classify"


def assert_gives_pythons_scores(program, file):
    tree = portackpt.load(file)
    lines = run(program, file).splitlines()
    scores = torch.tensor([[float(score) for score in line.split()] for line in lines])
    torch.testing.assert_close(scores, tree["model"](tree["points"]), atol=1e-4, rtol=1e-5)
    assert (scores.argmax(1) == tree["labels"]).float().mean() > 0.9


def assert_serves_a_project(folder, file, **settings):
    build(CONSUMER, folder / "consumer", **settings)
    samples.example.main(file)
    assert_gives_pythons_scores(folder / "consumer/classify", file)
    assert run(folder / "consumer/print_step", file) == "100\n"


def modules_in(package):
    return {path.relative_to(package) for path in package.rglob("*.py*") if path.suffix != ".pyc"}


def test_the_example_gives_pythons_outputs_with_no_library_but_the_standard_one(classify, file):
    run(sys.executable, ROOT / "examples/cpp/train.py", file)
    assert_gives_pythons_scores(classify, file)
    needed = re.findall(r"NEEDED.*\[lib(.+?)\.so", run(need_program("readelf"), "-d", classify))
    assert {"c"} <= set(needed) <= {"stdc++", "m", "gcc_s", "c", "pthread"}


def test_a_state_dict_from_an_accelerator_is_read_without_one(accelerator, classify, file):
    samples.example.main(file)
    expected = run(classify, file)
    tree = portackpt.load(file, device=accelerator, rebuild=False)
    portackpt.save(tree, file)
    with portackpt.open(file) as checkpoint:
        assert checkpoint.info("model/0.weight").device == accelerator
    assert run(classify, file, CUDA_VISIBLE_DEVICES="") == expected


def test_a_wrong_type_a_missing_path_and_damage_are_named(classify, file):
    model = samples.example.make_model()
    portackpt.save({"model": model, "step": 1}, file)
    assert f"{file}: there is no points; the root holds model, step" in run(
        classify, file, status=1
    )
    samples.damage(file, model[2].bias)
    assert f"{file}: the data of model/2/bias fails its checksum" in run(classify, file, status=1)
    portackpt.save({"model": model.double()}, file)
    assert "float64[32, 2], but was read as float32" in run(classify, file, status=1)


def test_a_copy_made_in_cpp_is_the_same_tree_in_python(library, file, tmp_path):
    tree = samples.tree_of_everything()
    portackpt.save(tree, file, metadata={"run": "a"})
    run(library / "copy_checkpoint", file, tmp_path / "copy.h5")
    judge.judge(tmp_path / "copy.h5")
    assert spec_reader.read((tmp_path / "copy.h5").read_bytes())[-1].links[".metadata"]
    assert_same(portackpt.load(tmp_path / "copy.h5"), tree)


def test_the_shared_library_exports_the_c_header_and_nothing_else(library):
    header = (ROOT / "csrc/include/portackpt/portackpt.h").read_text()
    symbols = run(need_program("nm"), "-D", "--defined-only", library / "libportackpt_c.so")
    exported = {line.split()[-1] for line in symbols.splitlines()}
    assert exported == set(re.findall(r"\b(portackpt_\w+)\(", header))


def test_find_package_works_from_an_install(installed, tmp_path, file):
    assert_serves_a_project(tmp_path, file, CMAKE_PREFIX_PATH=installed, WANTED_VERSION="0.1")


def test_add_subdirectory_works(tmp_path, file):
    assert_serves_a_project(tmp_path, file, CHECKOUT=ROOT)


def test_find_package_works_from_a_wheel_that_was_built_from_the_sdist(tmp_path, file):
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so")
    shutil.copytree(ROOT, source, ignore=leftovers)
    script = (
        "import os, sys, setuptools.build_meta as b; os.chdir(sys.argv[1]); b.build_sdist('..')"
    )
    run(sys.executable, "-c", script, source)
    [sdist] = tmp_path.glob("*.tar.gz")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, sdist)
    assert modules_in(site / "portackpt") == modules_in(source / "portackpt")
    shutil.rmtree(source)

    folder = run(site / "bin/portackpt", "--cmake-dir", PYTHONPATH=site).strip()
    assert folder.startswith(str(site))
    assert_serves_a_project(tmp_path, file, portackpt_DIR=folder, WANTED_VERSION="0.1")


def test_the_checkouts_package_refuses_another_version(tmp_path):
    folder = run(sys.executable, "-m", "portackpt", "--cmake-dir").strip()
    settings = [f"-Dportackpt_DIR={folder}", "-DWANTED_VERSION=9.0"]
    refusal = run(need_program("cmake"), "-S", CONSUMER, "-B", tmp_path, *settings, status=1)
    assert f"{folder}/portackptConfig.cmake, version: {portackpt.__version__}" in refusal
