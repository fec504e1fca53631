"""Every peer, in each setting that might be its fastest. None checks anything on loading."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flashpack.deserialization
import flashpack.serialization
import h5py
import safetensors.torch
import tensorizer
import torch
import ztensor


def save_torch(tensors, path, crc):
    torch.serialization.set_crc32_options(crc)
    torch.save(tensors, path)
    torch.serialization.set_crc32_options(True)


def save_ztensor(tensors, path):
    # Its canonical form pads each tensor to 64 KiB, and publishing syncs.
    with ztensor.Writer(path, canonical=False, align=4096, publish=False) as writer:
        for name, tensor in tensors.items():
            writer.add(name, tensor.numpy().reshape(-1).view("u1"), tensor.shape, "f32")


def save_tensorizer(tensors, path):
    serializer = tensorizer.TensorSerializer(path)
    serializer.write_state_dict(tensors)
    serializer.close()


def save_h5py(tensors, path):
    with h5py.File(path, "w", libver="latest") as file:
        for name, tensor in tensors.items():
            file.create_dataset(name, data=tensor.numpy(), track_times=False)


SAVERS = {
    "torch": partial(save_torch, crc=True),
    "torch, no CRC": partial(save_torch, crc=False),
    "safetensors": safetensors.torch.save_file,
    "ztensor": save_ztensor,
    "flashpack": lambda tensors, path: flashpack.serialization.pack_to_file(tensors, path, None),
    "tensorizer": save_tensorizer,
    "h5py": save_h5py,
}


def map_ztensor(path):
    with ztensor.open(path) as source:
        return {name: torch.utils.dlpack.from_dlpack(t.__dlpack__()) for name, t in source.items()}


def load_flashpack(path, parallel):
    os.environ["FLASHPACK_CPU_PARALLEL_READ"] = str(int(parallel))
    storage, metadata = flashpack.deserialization.read_flashpack_file(path)
    return dict(flashpack.deserialization.iterate_from_flash_tensor(storage, metadata))


def load_tensorizer(path, readers):
    with tensorizer.TensorDeserializer(path, device="cpu", num_readers=readers) as source:
        return dict(source)


def load_h5py(path):
    with h5py.File(path) as file:
        return {name: torch.from_numpy(dataset[()]) for name, dataset in file.items()}


def restore_h5py(target, path):
    with h5py.File(path) as file:
        for name, tensor in target.items():
            file[name].read_direct(tensor.numpy())


class Copies(dict):
    """Keeps the mapped tensors as well, so that unmapping them is not timed."""


@dataclass
class Loader:
    saver: str
    read: Callable
    maps: bool = False
    in_place: Callable | None = None

    def load(self, path):
        """Ends with every byte in memory that the tensors own."""
        tensors = self.read(path)
        if not self.maps:
            return tensors
        copies = Copies((name, tensor.clone()) for name, tensor in tensors.items())
        copies.mapped = tensors
        return copies

    def restore(self, target, path):
        if self.in_place:
            return self.in_place(target, path)
        tensors = self.read(path)
        for name, tensor in tensors.items():
            target[name].copy_(tensor)
        return tensors  # so that unmapping or freeing them is not timed


LOADERS = {
    "torch": Loader("torch", torch.load),
    "torch, mmap": Loader("torch", partial(torch.load, mmap=True), maps=True),
    "safetensors, mmap": Loader("safetensors", safetensors.torch.load_file, maps=True),
    "safetensors, pread": Loader(
        "safetensors", partial(safetensors.torch.load_file, backend="pread")
    ),
    "ztensor": Loader("ztensor", map_ztensor, maps=True),
    "flashpack": Loader("flashpack", partial(load_flashpack, parallel=False), maps=True),
    "flashpack, parallel": Loader("flashpack", partial(load_flashpack, parallel=True)),
    "tensorizer, 2 readers": Loader("tensorizer", partial(load_tensorizer, readers=2)),
    "tensorizer, 8 readers": Loader("tensorizer", partial(load_tensorizer, readers=8)),
    "h5py": Loader("h5py", load_h5py, in_place=restore_h5py),
}
