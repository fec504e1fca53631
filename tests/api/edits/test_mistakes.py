"""Edits that do not fit, and the edits that a mismatch suggests."""

import copy
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.fusing import CHANGES, PARTS, WHOLE, model_of, outputs_of, run_of, train
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import Concat, CorruptError, MismatchError, Resize, Split, Transpose


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (
            Transpose("model/0/qq"),
            "no tensor with two dimensions matches 'model/0/qq' in Transpose",
        ),
        (Transpose(["model/0/q", "**/bias"]), r"matches '\*\*/bias'"),
        (Resize("model/0/q"), "no tensor of both the file and the target matches"),
        (Concat(["model/*/q", "model/*/key"], WHOLE), r"no tensor matches 'model/\*/key'"),
        (
            Concat(["model/*/q", "model/*/k/weight"], WHOLE),
            "the file has no model/0/k/weight/weight",
        ),
        (Concat(PARTS, "model/qkv"), "same number of . wildcards"),
        (Concat(PARTS, WHOLE, dim=1), "cannot be joined in dimension 1"),
        (Concat(PARTS, WHOLE, dim=2), "has no dimension 2"),
        (Concat(PARTS, "model/*/out"), "the file has model/0/out/weight already"),
        (Split("model/*/q", ["model/*/a", "model/*/b"]), r"without `sizes`.* have the sizes \[\]"),
        (Split("model/*/q", ["model/*/a", "model/*/b"], sizes=[3, 4]), "must add up to 6"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_edit_that_does_not_fit_changes_nothing(file, edit, problem):
    portackpt.save(train(run_of("apart", 0), range(1)), file)
    before = copy.deepcopy((new := run_of("fused", 1))["model"].state_dict())
    with pytest.raises(MismatchError, match=f"{re.escape(file.name)}: .*{problem}"):
        portackpt.restore(new, file, edits=[edit], strict=False)
    assert_same(new["model"].state_dict(), before)


def test_edits_and_their_paths_have_to_be_such(file):
    portackpt.save({"w": torch.ones(2)}, file)
    with pytest.raises(TypeError, match="`edits` takes Resize"):
        portackpt.restore({"w": torch.ones(2)}, file, edits="w")
    for make in (lambda: Resize([]), lambda: Transpose(3), lambda: Concat(["a"], ["b"])):
        with pytest.raises(TypeError, match="needs one path or more"):
            make()


def test_damage_in_one_part_is_found_before_anything_changes(file):
    parts = {"a": torch.full((4000,), 1.5), "b": torch.full((4000,), 2.5)}
    portackpt.save(parts, file)
    raw = bytearray(file.read_bytes())
    raw[raw.index(parts["b"].numpy().tobytes()) + 9] ^= 1
    file.write_bytes(raw)
    with pytest.raises(CorruptError, match="the data of b fails"):
        portackpt.restore(new := {"c": torch.zeros(8000)}, file, edits=[Concat(["a", "b"], "c")])
    assert not new["c"].any()


def test_a_meta_tensor_can_shrink_but_has_no_values_to_grow_with(file):
    portackpt.save(old := nn.Embedding(5, 4), file)
    options = {"device": "cpu", "edits": [Resize("weight")]}
    portackpt.restore(new := nn.Embedding(3, 4, device="meta"), file, **options)
    assert torch.equal(new.weight, old.weight[:3])
    with pytest.raises(MismatchError, match="on the meta device"):
        portackpt.restore(nn.Embedding(8, 4, device="meta"), file, **options)


def test_numpy_arrays_and_strided_tensors_are_edited_too(file):
    turned, rows = torch.randn(3, 4).T, np.arange(6.0).reshape(3, 2)
    portackpt.save({"t": turned, "rows": np.asfortranarray(rows), "n": [torch.ones(2)]}, file)
    new = {"t": torch.zeros(3, 4), "rows": np.full((4, 2), 7.0), "n": [torch.zeros(3)]}
    portackpt.restore(new, file, edits=[Transpose("t"), Resize(["rows", "n"])])
    expected = np.vstack([rows, [7, 7]])
    assert_same(new, {"t": turned.T.clone(), "rows": expected, "n": [torch.tensor([1.0, 1, 0])]})


def test_a_module_whose_only_layers_are_fused_keeps_its_counter(file):
    old, new = model_of("apart", 0), model_of("fused", 1)
    outputs_of(old)
    for layer in (*old, *new):
        del layer.out
    portackpt.save({"model": old}, file)
    portackpt.restore({"model": new}, file, edits=CHANGES["fuse"][2])
    assert new[0].calls == 1


def suggested(target, file, **options):
    with pytest.raises(MismatchError) as raised:
        portackpt.restore(target, file, **options)
    code = re.search(r"pass edits=(\[.*\)\])", str(raised.value))[1]
    return eval(code), str(raised.value)


@pytest.mark.parametrize("change", ["fuse", "split", "transpose", "split columns"])
@pytest.mark.parametrize("name", ["model", "net"])
def test_the_suggested_edits_settle_the_mismatch(file, change, name):
    portackpt.save(old := train(run_of(CHANGES[change][0], 0), range(2)), file)
    new = run_of(CHANGES[change][1], 1)
    target, options = {name: new["model"], "optimizer": new["optimizer"]}, {"model": name}
    edits, _ = suggested(target, file, rename=options)
    assert len(edits) <= 3
    portackpt.restore(target, file, edits=edits, rename=options)
    torch.testing.assert_close(*(outputs_of(train(r, [2])["model"]) for r in (new, old)))


def test_a_square_weight_in_a_state_dict_is_left_to_the_user(tmp_path):
    save_file(model_of("apart", 0).state_dict(), file := tmp_path / "model.safetensors")
    edits, text = suggested(model_of("turned", 1), file)
    assert edits == [Transpose("*.k.weight"), Transpose("*.v.weight")]
    assert "any of these square weights" in text


def test_a_grown_tie_is_suggested_once(file):
    def build(rows):
        model = nn.Sequential(nn.Embedding(rows, 4), nn.Linear(4, rows, bias=False))
        model[1].weight = model[0].weight
        return model

    portackpt.save(old := build(5), file)
    edits, _ = suggested(build(7), file)
    assert edits == [Resize("0/weight")]
    portackpt.restore(new := build(7), file, edits=edits)
    assert torch.equal(new[1].weight[:5], old[0].weight)


def test_a_square_conv1d_is_refused_by_a_linear_until_it_is_transposed(file):
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D
    portackpt.save(old := nn.Sequential(conv(4, 4)), file)
    new = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(MismatchError, match=r"add portackpt.Transpose\(paths='0/weight'\)"):
        portackpt.restore(new, file, strict=False)
    portackpt.restore(new, file, edits=[Transpose("0/weight")])
    torch.testing.assert_close(new(torch.eye(4)), old(torch.eye(4)))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_models_own_note_of_its_vocabulary_follows_a_resize(file, is_tied):
    transformers = pytest.importorskip("transformers")

    def build():
        sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=is_tied)
        return transformers.LlamaForCausalLM(config)

    portackpt.save(old := build(), file)
    (new := build()).resize_token_embeddings(12, mean_resizing=False)
    portackpt.restore(new, file, edits=suggested(new, file)[0])
    assert new.vocab_size == new.config.vocab_size == 12
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(new(tokens, labels=tokens).logits[..., :9], old(tokens).logits)
