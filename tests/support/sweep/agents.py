"""Stable-Baselines3's agents. The agent itself is in the tree, with its environment and buffers."""

import contextlib
import functools
import os
import random
import tempfile
from unittest import mock

_ON_POLICY = {"n_steps": 8}
_OFF_POLICY = {"buffer_size": 128, "learning_starts": 8, "batch_size": 4}
_AGENTS = {
    "PPO": ("CartPole-v1", {**_ON_POLICY, "batch_size": 4, "n_epochs": 2}),
    "A2C": ("CartPole-v1", _ON_POLICY),
    "DQN": ("CartPole-v1", {**_OFF_POLICY, "target_update_interval": 12}),
    "SAC": ("Pendulum-v1", _OFF_POLICY),
    "TD3": ("Pendulum-v1", _OFF_POLICY),
}


@contextlib.contextmanager
def _without_a_clock():
    """An agent keeps the time of day, also in the name of its log folder."""
    with (
        mock.patch.multiple("time", time=lambda: 0.0, time_ns=lambda: 0),
        mock.patch.dict(os.environ, SB3_LOGDIR=tempfile.gettempdir()),
    ):
        yield


@_without_a_clock()
def _learn(tree):
    tree["agent"].learn(8, reset_num_timesteps=False)


@_without_a_clock()
def _case(cls, environment, settings):
    agent = cls("MlpPolicy", environment, policy_kwargs={"net_arch": [8]}, device="cpu", **settings)
    agent.set_random_seed(random.randrange(1000))
    return {"agent": agent}, _learn


def of_stable_baselines():
    import stable_baselines3 as library

    return {n: functools.partial(_case, getattr(library, n), *rest) for n, rest in _AGENTS.items()}
