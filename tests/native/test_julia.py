import h5py
import numpy as np
import pytest
import torch
from native import samples
from native.builds import ROOT, run
from native.runs import saved_by_two_ranks
from support import judge
from support.outside import need_program
from support.trees import assert_same

import portackpt


@pytest.fixture(scope="module")
def julia(library):
    command = [need_program("julia"), "--startup-file=no", "-O0", f"--project={ROOT / 'julia'}"]
    shared = {"PORTACKPT_LIBRARY": library / "libportackpt_c"}
    return lambda *arguments, **options: run(*command, *arguments, **{**shared, **options})


def through_julia(julia, trees, folder, options=""):
    files = [folder / f"{index}.h5" for index in range(len(trees))]
    for tree, file in zip(trees, files, strict=True):
        portackpt.save(tree, file, metadata={"run": "a"})
    code = f'import Portackpt as P; for f in ARGS P.save(f * ".copy", P.load(f; {options})) end'
    julia("-e", code, *files)
    for file in files:
        judge.judge(f"{file}.copy")
    return [f"{file}.copy" for file in files]


def test_the_packages_own_tests_pass(julia):
    assert "Test Summary" in julia(ROOT / "julia/test/runtests.jl")


def test_plain_trees_come_back_from_julias_own_types_unchanged(julia, tmp_path):
    weight = torch.randn(2, 3, 4)
    tree = {
        "z": {"weight": weight, "tied": weight, "empty": torch.ones(0, 2), "one": torch.tensor(1)},
        "dtypes": [weight.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.bool)],
        "values": (None, True, -(2**70), float("nan"), 1j, "größe\0", b"\0", np.float32(2), {3}),
        "keys": {"a/b": 1, "": 2, 3: 3, None: 4, (1, 2): 5},
        "packed": [list(range(100)), ("a", "") * 10, [0.5] * 16, [], {}],
    }
    trees = [tree, weight, 7, [1] * 20, torch.eye(2).to_sparse()]
    for copy, original in zip(through_julia(julia, trees, tmp_path), trees, strict=True):
        assert_same(portackpt.load(copy), original)


def test_anything_comes_back_from_an_exact_load_unchanged(julia, tmp_path):
    trees = [samples.tree_of_everything(), torch.nn.Parameter(torch.ones(2))]
    copies = through_julia(julia, trees, tmp_path, "exact = true")
    for copy, original in zip(copies, trees, strict=True):
        assert_same(portackpt.load(copy), original)
        with portackpt.open(copy) as checkpoint:
            assert checkpoint.metadata == {"run": "a"}


def test_julia_sees_the_dimensions_in_reverse_and_python_restores_its_tree(julia, file, tmp_path):
    model = torch.nn.Linear(3, 2)
    portackpt.save({"model": model, "x": (x := torch.randn(5, 3))}, file)
    code = """
        import Portackpt
        (; model, x) = Portackpt.load(ARGS[1])
        y = model.weight' * x .+ model.bias
        Portackpt.save(ARGS[2], (; y, size = size(x), element = x[3, 4]))
        Portackpt.save(ARGS[3], (; model = map(array -> 2array, model)))
    """
    julia("-e", code, file, tmp_path / "out.h5", tmp_path / "doubled.h5")
    out = portackpt.load(tmp_path / "out.h5")
    assert (out["size"], out["element"]) == ((3, 5), x[3, 2].item())
    torch.testing.assert_close(out["y"], model(x))
    target = torch.nn.Linear(3, 2)
    portackpt.restore({"model": target}, tmp_path / "doubled.h5")
    assert torch.equal(target.weight, 2 * model.weight)


def test_julia_loads_each_layout_and_a_box_of_it_and_compresses_them(julia, tmp_path):
    tree, places = samples.in_each_layout(tmp_path)
    code = """
        import Portackpt as P
        for f in ARGS
            box = P.load_box(f, "model/weight", 6:35, 16:25)
            P.save(f * ".copy", (; tree = P.load(f), box); compress = true)
        end
    """
    julia("-e", code, *places)
    box = tree["model"]["weight"][15:25, 5:35].contiguous()
    for place in places:
        assert_same(portackpt.load(f"{place}.copy"), {"tree": tree, "box": box})
        assert samples.compressed_in(f"{place}.copy") == ["tree/model/weight"]
        judge.judge(f"{place}.copy")


def test_julia_reads_columns_as_rows(julia, file):
    log = [
        {"step": n, "loss": n / 7, "tag": f"é{n}", "in": {"x": torch.randn(2, 3), "odd": n % 2 > 0}}
        for n in range(300)
    ]
    portackpt.save({"log": log}, file)
    with h5py.File(file) as opened:
        assert opened["log"].attrs["type"] == b"columns"
    code = """
        import Portackpt as P
        f = ARGS[1]
        P.save(f * ".copy", P.load(f))
        paths = "log/0", "log/299/loss", "log/17/in/x", "log/256/tag"
        P.save(f * ".parts", map(path -> P.load(f, path), paths))
        P.save(f * ".exact", P.load(f; exact = true))
    """
    julia("-e", code, file)
    parts = log[0], log[299]["loss"], log[17]["in"]["x"], log[256]["tag"]
    assert_same(portackpt.load(f"{file}.parts"), parts)
    assert_same(portackpt.load(f"{file}.copy"), {"log": log})
    assert_same(portackpt.load(f"{file}.exact"), {"log": log})


def test_julia_loads_a_collective_checkpoint_and_keeps_what_its_ranks_agreed_on(julia, tmp_path):
    state = saved_by_two_ranks(directory := tmp_path / "ranks")
    code = """
        import Portackpt as P
        f = ARGS[1]
        (; model, tied, own) = P.load(f)
        box = P.load_box(f, "tied", 6:35, 16:25)
        P.save(f * ".copy", (; model, tied, box, own = (own, P.load(f, ".ranks/.1/own"))))
        P.save(f * ".exact", P.load(f; exact = true))
    """
    julia("-e", code, directory)
    own = tuple(torch.full((30,), rank) for rank in range(2))
    box = state["weight"][15:25, 5:35].contiguous()
    expected = {"model": state, "tied": state["weight"], "box": box, "own": own}
    assert_same(portackpt.load(f"{directory}.copy"), expected)

    target = {"model": torch.nn.Linear(40, 50), "own": own[1], "step": 0}
    target["tied"] = target["model"].weight
    with pytest.raises(portackpt.MismatchError, match=": own differed between the 2 ranks"):
        portackpt.restore(target, f"{directory}.exact")
    portackpt.restore(target, f"{directory}.exact", exclude="own")
    assert target["step"] == 7
    assert_same(dict(target["model"].state_dict()), state)


def test_a_julia_training_loop_resumes_exactly(julia, tmp_path):
    script, whole, parts = ROOT / "julia/examples/train.jl", tmp_path / "a.h5", tmp_path / "b.h5"
    log = julia(script, whole, 400)
    assert julia(script, parts, 150) + julia(script, parts, 400) == log
    assert parts.read_bytes() == whole.read_bytes()
    losses = [float(line.split()[-1]) for line in log.splitlines()]
    assert losses[-1] < losses[0] / 2
    judge.judge(parts)


def test_a_missing_library_is_explained(julia, file):
    code = "import Portackpt; Portackpt.load(ARGS[1])"
    error = julia("-e", code, file, status=1, PORTACKPT_LIBRARY="absent")
    assert "cannot load the library absent; build it with CMake" in error
