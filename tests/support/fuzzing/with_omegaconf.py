import contextlib
import dataclasses
import pathlib

from omegaconf import Container, OmegaConf
from torch import nn

from .checks import Finding
from .samples import Mode

TEXTS = ["${alarm:}", "a${a.${alarm:1}}", "${a}", "${..a}", "${", "???", "\\???", "}${alarm:"] * 4


@dataclasses.dataclass
class Schema:
    width: int = 1
    mode: Mode = Mode.FAST


def _alarm(*_):
    raise Finding("a config that was not trusted calls a resolver")


getattr(OmegaConf, "register_resolver", OmegaConf.register_new_resolver)("alarm", _alarm)


def configs():
    items = {"a": 1, "b": {"c": "${a}", 2: [None, b"x", (1, "???x")]}, "d": "???", "e": ["f"] * 16}
    config = OmegaConf.create({**items, "path": pathlib.Path("a")})
    OmegaConf.set_readonly(config.b, True)
    others = [OmegaConf.create([1, {"a": "${..0}"}]), OmegaConf.structured(Schema)]
    return {"config": config, "part": config.b, "others": others}


def in_a_module():
    layer = nn.Linear(1, 1)
    layer.config = OmegaConf.create({"a": "b", "c": {"d": "${a}"}}).c
    return layer


def lone_config():
    return OmegaConf.create({"a": "b", "c": ["${a}"]})


def check(obj):
    if is_config := isinstance(obj, Container):
        with contextlib.suppress(Exception):
            OmegaConf.to_container(obj, resolve=True)
    return is_config


SAMPLES = [configs, in_a_module, lone_config]
