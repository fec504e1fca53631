"""`convert`'s select, exclude, rename and dtype. `load` with the same arguments is the judge."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.fusing import CHANGES, Attention, outputs_of, run_of, train
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import MismatchError, Resize, UnsupportedError
from portackpt.__main__ import main
from portackpt._file.derived import values


@pytest.fixture
def run(file):
    made = train(run_of("apart", 0), range(3)) | {"ids": torch.arange(4), "x": np.ones(2, "f4")}
    portackpt.save(made, file, metadata={"note": "kept"})
    return made


@pytest.mark.parametrize("at_once", [5, values._AT_ONCE])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("source", ["run.h5", "run.pt"])
def test_dtype_converts_what_load_does(tmp_path, file, run, dtype, source, at_once, monkeypatch):
    monkeypatch.setattr(values, "_AT_ONCE", at_once)
    portackpt.convert(file, source := tmp_path / f"as {source}")
    portackpt.convert(source, tmp_path / "out.h5", dtype=dtype)
    found = portackpt.load(tmp_path / "out.h5", rebuild=False)
    assert_same(found, portackpt.load(source, rebuild=False, dtype=dtype))
    assert_same(found["model"]["0.q.weight"], run["model"][0].q.weight.detach().to(dtype))
    assert found["optimizer"]["state"][0]["exp_avg"].dtype == torch.float32


def test_a_model_of_another_dtype_is_still_rebuilt(tmp_path, file, run):
    portackpt.convert(file, tmp_path / "out.h5", dtype=torch.bfloat16)
    made = portackpt.load(tmp_path / "out.h5", trusted=Attention)
    assert made["optimizer"].param_groups[0]["params"][0] is made["model"][0].q.weight
    assert made["model"][0].q.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_rounding_is_torchs_and_overflow_is_refused(tmp_path, file, dtype):
    odd = torch.tensor([0.0, -0.0, 1e-42, 1e-7, 1.00390625, 1.01171875, 447.0])
    portackpt.save({"w": (w := torch.cat([odd, torch.randn(5000)]))}, file)
    portackpt.convert(file, out := tmp_path / "out.safetensors", dtype=dtype)
    assert torch.equal(load_file(out)["w"].view(torch.uint8), w.to(dtype).view(torch.uint8))
    portackpt.save({"w": torch.tensor([1.0, torch.finfo(torch.float32).max])}, file)
    with pytest.raises(MismatchError, match=r"w is float32 in the file and holds 3\.4.*`dtype`"):
        portackpt.convert(file, out, dtype=dtype)
    assert len(load_file(out)["w"]) == len(w)


def test_the_command_exports_renamed_bf16_weights_without_the_head(tmp_path, file, run):
    flags = ["--exclude", "model/1/out", "--rename", "model/0=model/first", "--dtype", "bfloat16"]
    out = tmp_path / "out.safetensors"
    assert (
        main(["convert", str(file), str(out), "--select", "model", "--subtree", "model", *flags])
        == 0
    )
    weights = run["model"].state_dict().items()
    expected = {k.replace("0.", "first."): v.bfloat16() for k, v in weights if "1.out" not in k}
    assert_same(dict(sorted(load_file(out).items())), dict(sorted(expected.items())))


def test_the_flags_are_in_the_help_and_are_checked(capsys):
    for flags in (["--help"], ["--dtype", "int8"], ["--rename", "model"]):
        with pytest.raises(SystemExit):
            main(["convert", "a.h5", "b.h5", *flags])
    shown = capsys.readouterr()
    assert all(f"--{name}" in shown.out for name in ("select", "exclude", "rename", "dtype"))
    assert "expected one of" in shown.err
    assert "expected OLD=NEW" in shown.err


def test_what_is_excluded_is_nowhere_in_the_result(tmp_path, file, run):
    portackpt.convert(file, out := tmp_path / "out.h5", exclude="model/1/out")
    assert run["model"][1].out.weight.detach().numpy().tobytes() in file.read_bytes()
    assert run["model"][1].out.weight.detach().numpy().tobytes() not in out.read_bytes()
    assert portackpt.open(out).metadata == {"note": "kept"}


@pytest.mark.parametrize("source", ["run.h5", "named.pt"])
def test_a_renamed_run_goes_on_exactly(tmp_path, source):
    old = train(run_of("apart", 0, is_named=True), range(3))
    portackpt.save(old, tmp_path / "saved.h5")
    portackpt.convert(tmp_path / "saved.h5", tmp_path / source)
    rename = {"model": "net", "model/0/q": "net/0/q2"}
    portackpt.convert(tmp_path / source, tmp_path / "out.h5", rename=rename)
    layer = (new := run_of("apart", 1))["model"][0]
    layer.q2 = layer.q
    del layer.q
    portackpt.restore({"net": new["model"], "optimizer": new["optimizer"]}, tmp_path / "out.h5")
    layer.q = layer.q2
    assert layer.calls == (3 if source == "run.h5" else 0)
    assert_same(*(outputs_of(train(each, [3, 4])["model"]) for each in (new, old)))


def test_split_state_has_the_positions_that_torch_expects(tmp_path, file):
    portackpt.save(old := train(run_of("fused, turned", 0), range(3)), file)
    portackpt.convert(file, tmp_path / "out.pt", edits=CHANGES["split columns"][2])
    saved, new = torch.load(tmp_path / "out.pt"), run_of("turned", 1)
    assert list(saved["model"]) == list(new["model"].state_dict())
    for name, each in new.items():
        each.load_state_dict(saved[name])
    torch.testing.assert_close(*(outputs_of(train(each, [3, 4])["model"]) for each in (new, old)))


def test_state_that_cannot_follow_has_to_be_left_out(tmp_path, file):
    portackpt.save(old := train(run_of("apart", 0, torch.optim.Adafactor), range(1)), file)
    out, edits = tmp_path / "out.h5", CHANGES["transpose"][2]
    with pytest.raises(MismatchError, match=r"row_var.*exclude='optimizer'"):
        portackpt.convert(file, out, edits=edits)
    for options in ({"exclude": "optimizer"}, {"subtree": "model"}):
        portackpt.convert(file, out, edits=edits, **options)
    assert torch.equal(portackpt.load(out, rebuild=False)["0.k.weight"], old["model"][0].k.weight.T)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"select": "modle"}, "nothing matches 'modle'"),
        ({"select": []}, "`select` is empty"),
        ({"exclude": "modle"}, "nothing matches 'modle'"),
        ({"rename": {"modle": "x"}}, "nothing matches 'modle'"),
        ({"rename": {"ids": "x"}}, "sends both"),
        ({"rename": {"model/0": "first"}, "subtree": "model"}, "start its new path with model/"),
        ({"edits": [Resize("model")]}, "only `restore` has one"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, file, run, options, problem):
    with pytest.raises(MismatchError, match=problem):
        portackpt.convert(file, tmp_path / "out.h5", **options)
    assert not (tmp_path / "out.h5").exists()


@pytest.mark.parametrize("options", [{"exclude": "optimizer"}, {"dtype": torch.bfloat16}])
def test_a_part_never_replaces_its_source(file, run, options):
    with pytest.raises(UnsupportedError, match="would replace its source"):
        portackpt.convert(file, file, **options)


def test_a_hub_folder_is_rounded_and_loses_its_head(tmp_path, file):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
    )
    portackpt.save(model := transformers.LlamaForCausalLM(config), file)
    model.save_pretrained(tmp_path / "whole")
    portackpt.convert(tmp_path / "whole", f"{tmp_path}/rounded/", dtype=torch.bfloat16)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "rounded")
    assert_same(found.state_dict(), model.bfloat16().state_dict())
    options = {"exclude": "lm_head", "subtree": "model", "dtype": torch.bfloat16}
    with pytest.raises(UnsupportedError, match="pass the config of the result"):
        portackpt.convert(file, f"{tmp_path}/body/", **options)
    portackpt.convert(file, f"{tmp_path}/body/", config=config, **options)
    found = transformers.AutoModel.from_pretrained(tmp_path / "body")
    assert_same(found.state_dict(), model.model.state_dict())


def test_an_optimizer_with_many_names_loses_a_parameter(file, tmp_path):
    """The names that are kept are too large to be inline, and are in no file yet."""
    model = nn.ParameterDict({f"{'weight' * 20}{n}": torch.ones(2000) for n in range(60)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    sum(each.sum() * n for n, each in enumerate(model.values())).backward()
    optimizer.step()
    portackpt.save({"model": model, "optimizer": optimizer}, file)
    first, *others = model
    portackpt.convert(file, out := tmp_path / "out.h5", exclude=f"model/{first}")
    smaller = nn.ParameterDict({name: torch.zeros(2000) for name in others})
    resumed = torch.optim.SGD(smaller.parameters(), 0.1, momentum=0.9)
    portackpt.restore({"model": smaller, "optimizer": resumed}, out)
    for name in others:
        assert_same(smaller[name], model[name])
        assert_same(resumed.state[smaller[name]], optimizer.state[model[name]])
