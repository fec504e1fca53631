import copy
import errno
import io
import random

import h5py
import numpy as np
import pytest
import torch
from support.training import (
    Net,
    assert_same_training,
    fresh,
    state_by_name,
    train,
    trained,
    weights,
)
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import CorruptError, MismatchError, UntrustedError


def full(tree, step):
    scheduler = torch.optim.lr_scheduler.StepLR(tree["optimizer"], step)
    return {"rng": portackpt.RNG(), "step": step, **tree, "scheduler": scheduler}


def in_use(model=None):
    return full(trained(model or Net("ba", seed=9), lr=0.5), 7)


def everything(tree):
    return {
        "weights": weights(tree["model"]),
        "state": state_by_name(tree["model"], tree["optimizer"]),
        "options": copy.deepcopy(tree["optimizer"].state_dict()["param_groups"]),
        "scheduler": copy.deepcopy(tree["scheduler"].state_dict()),
        "step": tree["step"],
        "streams": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
    }


def refused(target, file, error, **options):
    random.random(), np.random.rand(), torch.rand(1)
    before = everything(target)
    with pytest.raises(error) as caught:
        portackpt.restore(target, file, **options)
    assert_same(everything(target), before)
    assert str(caught.value).startswith(f"{file}: ")
    assert "partly" not in str(caught.value)
    return str(caught.value)


def damage(file, path):
    with h5py.File(file) as h5:
        offset = h5[path].id.get_offset()
    with open(file, "r+b") as raw:
        raw.seek(offset)
        byte = raw.read(1)[0]
        raw.seek(offset)
        raw.write(bytes([byte ^ 1]))


def test_a_wrong_shape_changes_nothing(file):
    portackpt.save(full(trained(), 3), file)
    model = Net("ba")
    model.b = nn.Linear(4, 5)
    message = refused(in_use(model), file, MismatchError)
    assert "model/b/weight is float32[4, 4] in the file but float32[5, 4] in the target" in message
    assert "model/b/bias is float32[4] in the file but float32[5] in the target" in message
    assert "strict=False" in message


def test_one_error_lists_every_mismatch_with_near_names(file):
    tree = full(trained(), 3)
    tree["model"].decoder = nn.Linear(2, 2)
    tree["model"].register_buffer("count", torch.zeros(2))
    portackpt.save(tree, file)
    target = in_use()
    target["model"].decodr = nn.Linear(2, 2)
    target["model"].register_buffer("count", torch.zeros(3))
    target["epoch"] = 0
    message = refused(target, file, MismatchError)
    for line in [
        "model/decodr/weight is missing from the file (did you mean model/decoder/weight?)",
        "model/decodr/bias is missing from the file (did you mean model/decoder/bias?)",
        "model/decoder/weight is in the file but not in the target",
        "model/count is float32[2] in the file but float32[3] in the target",
        "epoch is missing from the file",
    ]:
        assert line in message


@pytest.mark.parametrize(
    "path", ["model/b/bias", "optimizer/state/model/a/weight/exp_avg_sq", "rng/torch"]
)
def test_a_bad_checksum_changes_nothing(file, path):
    portackpt.save(full(trained(), 3), file)
    damage(file, path)
    assert path in refused(in_use(), file, CorruptError)


def test_damage_outside_the_target_does_not_matter(file):
    tree = trained()
    portackpt.save(tree, file)
    damage(file, "optimizer/state/model/a/weight/exp_avg")
    model = Net(seed=9)
    portackpt.restore({"model": model}, file)
    assert_same(weights(model), weights(tree["model"]))


def test_verify_false_takes_damaged_bytes(file):
    portackpt.save({"x": torch.zeros(3, dtype=torch.uint8)}, file)
    damage(file, "x")
    target = {"x": torch.full((3,), 9, dtype=torch.uint8)}
    portackpt.restore(target, file, verify=False)
    assert target["x"].tolist() == [1, 0, 0]


class Settings:
    pass


def test_an_untrusted_value_changes_nothing(file):
    portackpt.save({**full(trained(), 3), "settings": Settings()}, file)
    target = {**in_use(), "settings": None}
    assert "Settings" in refused(target, file, UntrustedError)
    portackpt.restore(target, file, trusted=[Settings])
    assert type(target["settings"]) is Settings


def test_a_mismatch_leaves_lazy_and_meta_layers_unmade(file):
    portackpt.save(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)), file)
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2, device="meta"), nn.Linear(2, 3))
    with pytest.raises(MismatchError):
        portackpt.restore(model, file, device="cpu")
    assert model[0].has_uninitialized_params()
    assert model[1].weight.is_meta


def test_a_failing_hook_says_that_the_target_is_partly_restored(file):
    portackpt.save(trained(), file)
    target = fresh()
    target["model"].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(
        portackpt.Error, match=r"run.h5: ZeroDivisionError.*partly restored"
    ) as caught:
        portackpt.restore(target, file)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_disk_that_fails_after_the_checks_says_so_too(file):
    portackpt.save({"x": torch.ones(100)}, file)

    class FailsSecondTime(io.BytesIO):
        reads = 0

        def readinto(self, into):
            self.reads += self.tell() == 64
            if self.reads == 2:
                raise OSError(errno.EIO, "Input/output error")
            return super().readinto(into)

    with pytest.raises(OSError, match="partly restored") as caught:
        portackpt.restore({"x": torch.zeros(100)}, FailsSecondTime(file.read_bytes()))
    assert caught.value.errno == errno.EIO


def test_parameters_are_filled_where_they_are(file):
    tree = trained()
    portackpt.save(tree, file)
    target = trained(Net("ba", seed=9))
    train(target["model"], target["optimizer"])

    def addresses():
        return [(id(tensor), tensor.data_ptr()) for tensor in target["model"].parameters()]

    before = addresses()
    portackpt.restore(target, file)
    assert addresses() == before
    assert_same_training(target, tree)


def test_a_graph_notices_that_its_weights_were_restored(file):
    portackpt.save(Net(), file)
    model = Net(seed=9)
    loss = model(torch.ones(1, 4)).sum()
    portackpt.restore(model, file)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
