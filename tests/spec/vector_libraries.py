"""The contents of the vectors of spec/libraries.md. Each function imports its own library."""

import dataclasses
import datetime as dt
import enum
import io
from unittest import mock

import numpy as np

import portackpt


class Speed(enum.Enum):
    SLOW = 1
    FAST = 2


@dataclasses.dataclass
class Schema:
    width: int = 8
    speed: Speed = Speed.FAST


def configs():
    from omegaconf import OmegaConf

    items = {"lr": 0.5, "name": "???", "model": {"lr": "${lr}", "sizes": [1, 2]}, "other": None}
    config = OmegaConf.create(items)
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config.model.sizes, True)
    return {
        "config": config,
        "part": config.model,
        "list": OmegaConf.create([1, "${0}"]),
        "tuple": OmegaConf.create((1, 2)),
        "structured": OmegaConf.structured(Schema),
        "resolver": OmegaConf.create({"home": "${oc.env:HOME}"}),
    }


def objects():
    from omegaconf import OmegaConf
    from torch import nn

    config, model = OmegaConf.create({"lr": 0.5, "model": {"sizes": [1, "${lr}"]}}), nn.Identity()
    model.config = OmegaConf.create({"width": 8})
    return {"config": config, "model": model}


def configs_as_objects():
    """As by a writer that has no types for configs."""
    from portackpt._backends.omegaconf import kinds

    file = io.BytesIO()
    with mock.patch.object(kinds.Config, "narrow", return_value=kinds.OBJECT):
        portackpt.save(objects(), file)
    return file.getvalue()


def tables():
    import pandas as pd

    days = pd.date_range("2020-01-01", periods=2, unit="s", name="day")
    frame = pd.DataFrame(
        {
            "loss": np.float32([0.5, np.nan]),
            "done": [True, False],
            "count": pd.array([1, None], "Int16"),
            "note": pd.array(["a", None], pd.StringDtype("python")),
            "mixed": np.array([1, "b"], object),
            "gaps": pd.Series(["c", None], days, object),
            "split": pd.Categorical.from_codes([1, -1], pd.Index(["x", "y"], object), True),
            "when": days.tz_localize(dt.timezone(dt.timedelta(hours=1))),
            "took": np.array([3, "NaT"], "m8[ms]"),
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "bin": pd.interval_range(0, 2),
        },
        days,
    )
    frame.attrs = {"run": 1}
    levels = pd.MultiIndex.from_tuples([(1, 0.5), (1, 1.5)], names=["a", None])
    return {
        "frame": frame,
        "by_position": pd.DataFrame([[1, 2]], columns=[7, 7]),
        "series": pd.Series([1, 2], levels, name="s").set_flags(allows_duplicate_labels=False),
        "index": pd.RangeIndex(1, 7, 2),
        "scalars": [pd.NA, pd.NaT, days[0]],
    }


def subclasses():
    from support.subclasses import Layout, Scaled
    from torch import arange, int8, nn

    inner = Scaled(arange(4, dtype=int8).view(2, 2), arange(1.0, 3).view(2, 1), Layout(1))
    outer = Scaled(inner.detach(), arange(2.0, 3).view(1, 1), Layout(2, 0.5))
    return {"weight": nn.Parameter(inner), "nested": outer}


def jax_arrays():
    import flax
    import jax
    import jax.numpy as jnp

    return {
        "params": flax.core.freeze({"dense": {"kernel": jnp.arange(4, dtype=jnp.bfloat16)}}),
        "codes": jnp.array([-1, 7], jnp.int4),
        "weak": jnp.asarray(0.5),
        "key": jax.random.key(7),
    }


TREES = [configs, tables, subclasses, jax_arrays]
