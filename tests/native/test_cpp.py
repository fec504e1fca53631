import re
import sys

import pytest
from native import samples
from native.builds import ROOT, build, run
from native.consuming import CONSUMER, assert_gives_pythons_scores, assert_serves_a_project
from native.runs import saved_by_two_ranks
from support import judge
from support.bases import in_base
from support.outside import need_program
from support.trees import assert_same

import portackpt
from spec import h5py_reader, spec_reader


@pytest.fixture(scope="module")
def classify(installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    return build(ROOT / "examples/cpp", folder, CMAKE_PREFIX_PATH=installed) / "classify"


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


def test_a_copy_that_cpp_compresses_is_the_same_tree_in_python_and_h5py(library, file, tmp_path):
    tree, copy = samples.tree_of_everything(), tmp_path / "copy.h5"
    portackpt.save(tree, file, compress=True)
    run(library / "copy_checkpoint", file, copy, "--compress")
    assert samples.compressed_in(copy) == samples.compressed_in(file) != []
    judge.judge(copy)
    assert_same(portackpt.load(copy), tree)


def test_a_copy_of_an_incremental_file_is_whole_and_the_same_tree(library, file, tmp_path):
    tree, copy = samples.tree_of_everything(), tmp_path / "copy.h5"
    portackpt.save(tree, base := tmp_path / "base.h5")
    portackpt.save(tree, file, base=base)
    assert in_base(file)
    portackpt.save({}, base)  # which keeps the base under another name
    run(library / "copy_checkpoint", file, copy)
    assert not in_base(copy)
    assert_same(portackpt.load(copy), tree)


def test_a_copy_of_each_layout_is_the_same_tree(library, file, tmp_path):
    tree, places = samples.in_each_layout(tmp_path)
    for place in places:
        run(library / "copy_checkpoint", place.name, file, folder=tmp_path)
        assert_same(portackpt.load(file), tree)


def test_a_copy_of_a_collective_checkpoint_is_the_merged_file(library, file, tmp_path):
    state = saved_by_two_ranks(directory := tmp_path / "ranks")
    run(library / "copy_checkpoint", directory, file)
    portackpt.convert(directory, merged := tmp_path / "merged.h5")
    assert h5py_reader.listing(file) == h5py_reader.listing(merged)
    copy = portackpt.load(file, select=["model", "tied"])
    assert_same(dict(copy["model"].state_dict()), state)
    assert copy["tied"] is copy["model"].weight


def test_the_shared_library_exports_the_c_header_and_nothing_else(library):
    header = (ROOT / "csrc/include/portackpt/portackpt.h").read_text()
    symbols = run(need_program("nm"), "-D", "--defined-only", library / "libportackpt_c.so")
    exported = {line.split()[-1] for line in symbols.splitlines()}
    assert exported == set(re.findall(r"\b(portackpt_\w+)\(", header))


def test_find_package_works_from_an_install(installed, tmp_path, file):
    assert_serves_a_project(tmp_path, file, CMAKE_PREFIX_PATH=installed, WANTED_VERSION="0.1")


def test_the_tutorials_program_prints_what_its_script_saved(installed, tmp_path):
    page = (ROOT / "docs/tutorial/first-run.md").read_text()
    for language, name in (("python", "run.py"), ("cpp", "peek.cpp"), ("cmake", "CMakeLists.txt")):
        blocks = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
        (tmp_path / name).write_text("\n".join(blocks))
    run(sys.executable, "run.py", folder=tmp_path)
    program = build(tmp_path, tmp_path / "build", CMAKE_PREFIX_PATH=installed) / "peek"
    weight = portackpt.load(tmp_path / "run.h5", rebuild=False)["model"]["hidden.weight"]
    assert run(program, folder=tmp_path) == f"step 100: {weight[0, 1]:g}\n"


def test_add_subdirectory_works(tmp_path, file):
    assert_serves_a_project(tmp_path, file, CHECKOUT=ROOT)


def test_the_checkouts_package_refuses_another_version(tmp_path):
    folder = run(sys.executable, "-m", "portackpt", "--cmake-dir").strip()
    settings = [f"-Dportackpt_DIR={folder}", "-DWANTED_VERSION=9.0"]
    refusal = run(need_program("cmake"), "-S", CONSUMER, "-B", tmp_path, *settings, status=1)
    assert f"{folder}/portackptConfig.cmake, version: {portackpt.__version__}" in refusal
