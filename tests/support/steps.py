"""Checkpoints for a manager to look after, on a disk or behind a URL."""

import posixpath

import fsspec
import torch

from portackpt._storage import origins

SIZE = 20_000


def state(step):
    return {"first": torch.full((SIZE,), float(step)), "last": torch.full((SIZE,), float(step))}


def holds(target, step):
    return all(torch.equal(target[key], value) for key, value in state(step).items())


def save_steps(manager, steps):
    """`steps` is a sequence, or a mapping to metrics."""
    for step in steps:
        manager.save(step, state(step), metric=steps[step] if isinstance(steps, dict) else None)
    manager.wait()
    return manager


def going_on(manager):
    """As if the program had loaded a step, so that its saves continue the folder's run."""
    origins.note(manager.path(0), "read")
    return manager


def names_in(directory):
    """Without the lock of a manager that is still in use."""
    system, path = fsspec.core.url_to_fs(str(directory))
    system.invalidate_cache()
    names = map(posixpath.basename, system.ls(path, detail=False))
    return sorted(name for name in names if name != ".portackpt.lock")


def contents(url):
    system, path = fsspec.core.url_to_fs(url)
    return system.cat_file(path)


def rewrite(url, change):
    system, path = fsspec.core.url_to_fs(url)
    system.pipe_file(path, change(system.cat_file(path)))


def flip_data(data):
    """Only reading the second tensor shows this."""
    at = 6 * SIZE
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
