"""The Python rows of wide.py. Each takes a `Case`, and gives our work and the alternative's."""

import copy
import io
import itertools
import os
import zipfile
from functools import partial

import h5py
import safetensors.numpy
import safetensors.torch
import torch
from measuring import sync
from safetensors import safe_open
from wide_inputs import write_hdf5

import portackpt

ROWS = {}


def beside(alternative):
    def add(prepare):
        ROWS[prepare.__name__.replace("_", "-")] = alternative, prepare
        return prepare

    return add


def save_durably(case, path):
    torch.save(case.states(), path)
    sync(path)


def read_safetensors(path):
    """By default it maps the file, and reads nothing."""
    return safetensors.torch.load_file(path, backend="pread")


def opened(case, ours, theirs):
    """Two works that each open the flat file, and use it."""

    def work(open_file, use):
        with open_file() as file:
            return use(file)

    return (
        partial(work, partial(portackpt.open, case.flat_h5), ours),
        partial(work, partial(safe_open, case.safetensors, "pt"), theirs),
    )


@beside("`torch.save` of state dicts, `fsync`")
def save(case):
    ours = partial(portackpt.save, case.run, case.out / "a.h5")
    return ours, partial(save_durably, case, case.out / "a.pt")


@beside("safetensors")
def save_flat(case):
    ours = partial(portackpt.save, case.flat, case.out / "a.h5", fsync=False)
    return ours, partial(safetensors.torch.save_file, case.flat, case.out / "a.safetensors")


@beside("`torch.save`")
def save_to_memory(case):
    states = case.states()
    return lambda: portackpt.save(states, io.BytesIO()), lambda: torch.save(states, io.BytesIO())


@beside("`deepcopy`, `torch.save`, `fsync`")
def save_async(case):
    """Until the file is durable."""

    def theirs():
        torch.save(copy.deepcopy(case.states()), path := case.out / "a.pt")
        sync(path)

    return lambda: portackpt.save_async(case.run, case.out / "a.h5").result(), theirs


@beside("h5py")
def writer(case):
    def ours():
        with portackpt.Writer(case.out / "a.h5", fsync=False) as file:
            for name, tensor in case.flat.items():
                file.add(name, tensor)

    return ours, partial(write_hdf5, case.flat, case.out / "b.h5")


@beside("`torch.load` of the objects")
def load(case):
    theirs = partial(torch.load, case.run_pt, weights_only=False)
    return partial(portackpt.load, case.run_h5), theirs


@beside("`torch.load` of state dicts")
def load_states(case):
    return partial(portackpt.load, case.run_h5, rebuild=False), partial(torch.load, case.states_pt)


@beside("safetensors")
def load_flat(case):
    return partial(portackpt.load, case.flat_h5), partial(read_safetensors, case.safetensors)


@beside("safetensors")
def load_numpy(case):
    ours = partial(portackpt.load, case.flat_h5, arrays="numpy")
    return ours, partial(safetensors.numpy.load_file, case.safetensors)


@beside("safetensors, mapped")
def load_mapped(case):
    ours = partial(portackpt.load, case.flat_h5, mmap=True, verify=False)
    return ours, partial(safetensors.torch.load_file, case.safetensors)


@beside("safetensors")
def load_selected(case):
    def theirs():
        with safe_open(case.safetensors, "pt", backend="pread") as file:
            return {n: file.get_tensor(n) for n in file.keys() if n.startswith("1.")}  # noqa: SIM118

    return partial(portackpt.load, case.flat_h5, select="1"), theirs


@beside("`torch.load`")
def load_from_memory(case):
    portackpt.save(case.states(), file := io.BytesIO())
    ours, theirs = file.getvalue(), case.states_pt.read_bytes()
    return lambda: portackpt.load(io.BytesIO(ours)), lambda: torch.load(io.BytesIO(theirs))


@beside("`torch.load`")
def load_pt(case):
    return partial(portackpt.load, case.states_pt), partial(torch.load, case.states_pt)


@beside("safetensors")
def load_safetensors(case):
    return partial(portackpt.load, case.safetensors), partial(read_safetensors, case.safetensors)


@beside("h5py")
def load_foreign(case):
    def theirs():
        with h5py.File(case.plain_h5) as file:
            return {name: dataset[()] for name, dataset in file.items()}

    return partial(portackpt.load, case.plain_h5, foreign=True), theirs


@beside("`torch.load`, `load_state_dict`")
def restore(case):
    ours, path = partial(portackpt.restore, case.run, case.run_h5), case.states_pt
    return ours, lambda: case.load_states(torch.load(path))


@beside("`torch.load`, mapped, `load_state_dict`")
def restore_renamed(case):
    target, path = torch.nn.ModuleDict({"net": case.model}), case.states_pt

    def theirs():
        saved = torch.load(path, mmap=True)["model"]
        target.load_state_dict({f"net.{name}": tensor for name, tensor in saved.items()})

    options = {"rename": {"model": "net"}, "select": "model"}
    return partial(portackpt.restore, target, case.run_h5, **options), theirs


@beside("`safe_open`")
def open_metadata(case):
    return opened(case, lambda file: file.metadata, lambda file: file.metadata())


@beside("`safe_open`")
def open_slice(case):
    return opened(
        case,
        lambda file: file.tensor(case.largest, slice(2, 5)),
        lambda file: file.get_slice(case.largest)[2:5].clone(),
    )


@beside("`safe_open`")
def open_shapes(case):
    return opened(
        case,
        lambda file: [file.info(path).shape for path in file.paths()],
        lambda file: [file.get_slice(name).get_shape() for name in case.flat],
    )


@beside("`safe_open`")
def open_each_tensor(case):
    return opened(
        case,
        lambda file: [file.tensor(name) for name in case.flat],
        lambda file: [file.get_tensor(name).clone() for name in case.flat],
    )


@beside("`safe_open`")
def open_each_item(case):
    return opened(
        case,
        lambda file: [file[name] for name in case.flat],
        lambda file: [file.get_tensor(name).clone() for name in case.flat],
    )


@beside("`safe_open`, torch's reductions")
def stats(case):
    def figures(tensor):
        wide = tensor.double()
        return *tensor.aminmax(), wide.mean(), wide.norm(), tensor.isfinite().sum()

    return opened(
        case,
        lambda file: file.stats(),
        lambda file: [figures(file.get_tensor(name)) for name in case.flat],
    )


@beside("`ZipFile.testzip` of torch's file")
def verify(case):
    def theirs():
        with zipfile.ZipFile(case.states_pt) as file:
            return file.testzip()

    return partial(portackpt.verify, case.run_h5), theirs


@beside("`deepcopy`")
def clone(case):
    return partial(portackpt.clone, case.run), partial(copy.deepcopy, case.run)


@beside("`Module.to`, `load_state_dict`")
def move(case):
    """To where it is already, so this is all bookkeeping."""

    def theirs():
        case.model.to("cpu")
        case.optimizer.load_state_dict(case.optimizer.state_dict())

    return partial(portackpt.move, case.run, "cpu"), theirs


@beside("`torch.load`, safetensors, `fsync`")
def convert_to_safetensors(case):
    source, path = case.states_pt, case.out / "a.safetensors"

    def theirs():
        safetensors.torch.save_file(torch.load(source, mmap=True)["model"], path)
        sync(path)

    return partial(portackpt.convert, case.run_h5, path, subtree="model"), theirs


@beside("`torch.load`, `torch.save`, `fsync`")
def convert_from_pt(case):
    def theirs():
        torch.save(torch.load(case.states_pt, mmap=True), path := case.out / "a.pt")
        sync(path)

    return partial(portackpt.convert, case.states_pt, case.out / "a.h5"), theirs


@beside("`torch.save`, `fsync`, a rename, a deletion")
def manager_save(case):
    manager = portackpt.CheckpointManager(case.folder / "saved", 1, background=False)
    steps = itertools.count()

    def theirs():
        save_durably(case, partial_file := case.folder / "partial.pt")
        os.replace(partial_file, case.folder / "latest.pt")
        sync(case.folder)

    return lambda: manager.save(next(steps), case.run), theirs


@beside("`torch.load`, `load_state_dict`")
def manager_resume(case):
    folder, path = case.folder / "resumed", case.states_pt
    with portackpt.CheckpointManager(folder) as manager:
        manager.save(1, case.run)
    return (
        lambda: portackpt.CheckpointManager(folder).restore_latest(case.run),
        lambda: case.load_states(torch.load(path)),
    )
