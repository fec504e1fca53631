"""What comes along with a model, and is not meant for whoever gets the file."""

import argparse
import functools
import os
import pathlib
import re

import pytest
import torch
from support import forging
from support.resuming import one_warning
from torch import nn

import portackpt
from portackpt._file import atoms

SECRET = "hunter2-" + "x" * 8
HUB = "hf_" + "a1" * 17


def holding(**attributes):
    model = nn.Linear(1, 1)
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (argparse.Namespace(hf_token=SECRET), "x/hf_token"),
        (argparse.Namespace(token=SECRET), "x/token"),
        ({"wandb": {"WANDB_API_KEY": SECRET}}, "x/wandb/WANDB_API_KEY"),
        ({"weights": torch.ones(1), "db_password": SECRET}, "x/db_password"),
        ({"headers": {"Authorization": SECRET}}, "x/headers/Authorization"),
        (f"postgres://me:{SECRET}@localhost/runs", "x"),
        (["train.py", HUB], "x/1"),
        (["train.py", "--password", SECRET], "x"),
        (f"https://localhost/runs?token={SECRET}", "x"),
        ({"api_keys": [SECRET]}, "x/api_keys"),
        ({"credentials": {"user": "me", "word": SECRET}}, "x/credentials"),
        ({"wandb.api_key": SECRET.encode()}, "x/wandb.api_key"),
        ({"secretAccessKey": SECRET}, "x/secretAccessKey"),
        (os.environ, "x"),
    ],
)
def test_a_secret_in_an_attribute_is_left_out_with_a_warning(file, monkeypatch, value, path):
    monkeypatch.setenv("ANYTHING", SECRET)
    with one_warning(f"model/{path} is not saved"):
        portackpt.save({"model": holding(x=value)}, file)
    assert SECRET.encode() not in file.read_bytes()
    assert HUB.encode() not in file.read_bytes()


def test_a_tokenizers_tokens_stay_and_so_does_what_is_in_the_tree_by_itself(file):
    tokens = {"eos_token": "<|endoftext|>", "pad_token": "padding_token", "image_token": "<image>"}
    tokens |= {"hub_token": None, "use_auth_token": True, "label_key": "input_ids", "api_key": ""}
    own = {"hf_token": HUB, "args": argparse.Namespace(api_key=SECRET)}
    portackpt.save({"model": holding(tokens=tokens), **own}, file)
    loaded = portackpt.load(file)
    assert (loaded.pop("model").tokens, loaded) == (tokens, own)


def test_data_that_only_resembles_a_secret_stays(file):
    data = {
        "words": {"cookie": "NOUN", "secret": "ADJ", "last_token": "elephants"},
        "vocabulary": {**{str(n): "x" for n in range(600)}, "password": "NOUN"},
        "options": {"placeholder_token": "sks-person", "cache_key": "0cc175b9c0f1b6a831c399e269"},
        "folder": pathlib.PurePosixPath("/runs/sk-learn-baseline-resnet50-imagenet-seed0"),
        "pattern": re.compile("ftp://user:word@host"),
    }
    portackpt.save(holding(data=data), file)
    assert portackpt.load(file).data == data


def test_a_file_cannot_move_the_targets_secret_or_withhold_a_tensor(file):
    with one_warning("api_key"):
        root = forging.nodes_of({"client": Client(SECRET, 3), "weight": torch.ones(1)})
    client = root.at("client").children
    client["calls"] = atoms.text("reference", "client/api_key")
    forging.write(root, file)
    portackpt.restore({"client": (own := Client("mine", 0)), "weight": torch.zeros(1)}, file)
    assert (own.api_key, own.calls) == ("mine", None)
    root.children["weight"] = client["api_key"]
    forging.write(root, file)
    with pytest.raises(portackpt.MismatchError, match="weight is None in the file"):
        portackpt.restore({"client": own, "weight": torch.zeros(1)}, file)


class Client:
    def __init__(self, api_key, calls):
        self.api_key, self.options, self.calls = api_key, {"password": api_key, "n": calls}, calls


class Stateful(Client):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("cls", [Client, Stateful])
@pytest.mark.parametrize("hold", [lambda client: client, lambda client: holding(client=client)])
def test_load_gives_none_and_restore_keeps_the_targets_own(file, cls, hold):
    with one_warning("api_key"):
        portackpt.save({"x": hold(cls(SECRET, 3))}, file)
    portackpt.restore({"x": hold(own := cls("mine", 0))}, file, attributes=True)
    assert vars(own) == vars(cls("mine", 3))
    loaded = portackpt.load(file, trusted=[cls])["x"]
    assert vars(getattr(loaded, "client", loaded)) == vars(cls(None, 3))


class Loop:
    def __init__(self, model):
        self.model, self.data, self.table = model, "private rows", torch.full((9,), 1234.5)

    def on_forward(self, *_):
        pass

    __call__ = on_forward


@pytest.mark.parametrize(
    "attach",
    [
        lambda model, loop: model.register_forward_hook(loop.on_forward),
        lambda model, loop: model.register_forward_hook(functools.partial(loop.on_forward, 1)),
        lambda model, loop: model.register_forward_hook(functools.partial(Loop.on_forward, loop)),
        lambda model, loop: model.register_forward_hook(loop),
        lambda model, loop: setattr(model, "callback", loop.on_forward),
    ],
)
def test_a_hook_brings_only_a_name_of_the_training_loop(file, attach):
    model = holding()
    attach(model, loop := Loop(model))
    portackpt.save(model, file)
    raw = file.read_bytes()
    assert b"Loop" in raw
    assert b"private rows" not in raw
    assert loop.table.numpy().tobytes() not in raw
    target = holding()
    attach(target, Loop(target))
    portackpt.restore(target, file)
    assert torch.equal(target.weight, model.weight)


def test_a_hook_whose_object_is_in_the_tree_is_rebuilt(file):
    (model := holding()).register_forward_hook((loop := Loop(model)).on_forward)
    portackpt.save({"model": model, "loop": loop}, file)
    loaded = portackpt.load(file, trusted=[Loop, Loop.on_forward])
    assert [hook.__self__ for hook in loaded["model"]._forward_hooks.values()] == [loaded["loop"]]


def test_what_is_excluded_is_nowhere_or_refused(file):
    config = {"notes": "private rows"}
    portackpt.save({"model": holding(config=config), "config": config}, file, exclude="config")
    assert b"private rows" not in file.read_bytes()
    with pytest.raises(portackpt.MismatchError, match="same object"):
        portackpt.save({"loop": Loop(config), "config": config}, file, exclude="config")


def test_a_dict_with_a_secret_is_compared_without_it(file):
    with one_warning("password"):
        portackpt.save(holding(options={"password": SECRET, "n": 1}), file)
    report = portackpt.restore(holding(options={"password": "mine", "n": 1}), file)
    assert report.differences == []
