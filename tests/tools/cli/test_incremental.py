import json
import os

import h5py
import pytest
import torch
from support.bases import flip_in

import portackpt


@pytest.fixture(autouse=True)
def _files(command):
    tree = {"layers": [torch.randn(2000) for _ in range(5)], "step": 1}
    portackpt.save(tree, "base.h5")
    tree["layers"][4] += 1
    portackpt.save(tree, "run.h5", base="base.h5")
    portackpt.save(tree, "whole.h5")


def test_inspect_shows_what_lies_where(command):
    assert command("inspect", "run.h5").rows == [
        "run.h5: 5 tensors, 40.0 kB, 32.0 kB of it in the base base.h5",
        "layers list[5] 40.0 kB",
        "{0..3} float32[2000] cpu 8.0 kB in the base",
        "4 float32[2000] cpu 8.0 kB",
        "step int 1",
    ]
    assert command("inspect", "run.h5", "layers/0").rows[1].endswith("in the base")
    listing = json.loads(command("inspect", "--json", "run.h5").out)
    assert (listing["base"]["name"], listing["base"]["problem"]) == ("base.h5", None)
    found = [entry["path"] for entry in listing["entries"] if entry.get("in_base")]
    assert found == [f"layers/{n}" for n in range(4)]


def test_diff_and_statistics_see_the_same_values_as_in_a_whole_file(command):
    assert command("diff", "run.h5", "whole.h5").rows == ["no differences"]
    assert command("diff", "base.h5", "run.h5") == command("diff", "base.h5", "whole.h5")
    ours, whole = (command("inspect", "--stats", name) for name in ("run.h5", "whole.h5"))
    assert ours.rows[1:] == whole.rows[1:]


@pytest.mark.parametrize("destination", ["new.h5", "run.h5"])
def test_convert_makes_the_file_whole(command, tmp_path, destination):
    assert command("convert", "run.h5", destination) == (0, "", "")
    assert (tmp_path / destination).read_bytes() == (tmp_path / "whole.h5").read_bytes()


def test_convert_keeps_the_base_that_it_replaces(command):
    assert command("convert", "run.h5", "base.h5").status == 0
    assert command("verify", "run.h5").status == 0


def test_verify_names_a_damaged_base(command):
    flip_in("base.h5", "layers/2")
    outcome = command("verify", "run.h5")
    assert outcome.status == 1
    assert "layers/2 in the base ./base.h5 fails its checksum" in outcome.err


def test_a_damaged_base_is_no_edit_of_a_file_that_was_edited(command):
    with h5py.File("run.h5", "r+") as edited:
        edited["layers/4"][0] = 9
    assert "layers/4" in command("diff", "--foreign", "run.h5", "whole.h5").out
    flip_in("base.h5", "layers/2")
    assert "fails its checksum" in command("diff", "--foreign", "run.h5", "whole.h5").err


def test_a_missing_base_is_named_and_the_option_says_where_it_is(command):
    os.renames("base.h5", "store/moved.h5")
    assert "base.h5 is missing" in command("inspect", "run.h5").rows[0]
    for arguments in (
        ["verify", "run.h5"],
        ["diff", "run.h5", "whole.h5"],
        *[["convert", "run.h5", name] for name in ("new.h5", "new.safetensors")],
    ):
        outcome = command(*arguments)
        assert outcome.status
        assert "base.h5 is missing" in outcome.err
        assert "--base" in outcome.err
        assert command(*arguments, "--base", "store/moved.h5").status == 0
