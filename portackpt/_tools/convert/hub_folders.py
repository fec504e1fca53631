"""The files in a model's folder: which are the model, which are not, and how it is replaced."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence

from ..._errors import UnsupportedError
from ..._file.reader import Facts
from ..._formats.indexes import weights_in
from ..._printable import listed
from ..._storage import copies
from ..._storage.folders import folder_at
from ..._storage.locks import FolderLock

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

# Inside the folder, so that a rename never leaves its disk.
_NEW, _OLD = ".portackpt.new", ".portackpt.old"
_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}\.")
_TRAINER_FILE, _SHARDED = "state.h5", {"index.h5", ".metadata"}
_ADAPTER, _WHOLE = "adapter_model", "(diffusion_pytorch_|pytorch_)?model"
_STATE = re.compile(r".*\.(pt|pth|bin|ckpt|h5|safetensors)|trainer_state\.json|global_step[0-9]+")


def checkpoint_in(source: str) -> str:
    """A `checkpoint-N` folder of `TrainerMixin` stands for the checkpoint in it."""
    inner = os.path.join(source, _TRAINER_FILE)
    there = set(os.listdir(source)) if os.path.exists(inner) else set()
    return inner if there and not (weights_in(there) or there & _SHARDED) else source


def left_behind(facts: Facts) -> list[str]:
    """A note on the state that lies beside the weights of a folder, such as an optimizer's."""
    if not facts.model_folder:
        return []
    read = {os.path.basename(part) for part in facts.parts}
    there = sorted(folder_at(facts.model_folder).files(with_folders=True))
    found = [name for name in there if _STATE.fullmatch(name) and name not in read]
    what = (
        "left out, as only the weights of a folder are read; to convert one of these torch files, "
        "pass its own path"
    )
    return [f"{what}: {listed(found, 8)}"] if found else []


@contextlib.contextmanager
def replacing_model(folder: str, stem: str, protected: Sequence[str]) -> Iterator[str]:
    """Yields a folder to write into, whose files become the model if the block ends well.

    The folder's other files, such as the tokenizer's, stay.
    """
    new, old = os.path.join(folder, _NEW), os.path.join(folder, _OLD)
    with contextlib.ExitStack() as stack:
        if not os.path.isdir(folder):
            os.mkdir(folder)
            stack.callback(_remove_if_empty, folder)
        (lock := FolderLock(folder)).acquire()
        stack.callback(lock.release)
        earlier = _files_of_model(folder, stem)
        if stem != _ADAPTER and os.path.exists(os.path.join(folder, ADAPTER_CONFIG)):
            raise UnsupportedError(
                f"{folder} holds an adapter, which from_pretrained would apply to the new model",
                f"choose another folder, or move {ADAPTER_CONFIG} and its weights out of this one",
            )
        kept = {os.path.realpath(each) for each in protected}
        if own := next((n for n in earlier if os.path.realpath(f"{folder}/{n}") in kept), None):
            raise UnsupportedError(
                f"the result would replace {own}, which is one of its source files",
                "choose another folder",
            )
        shutil.rmtree(new, ignore_errors=True)  # left by a kill
        os.mkdir(new)
        stack.callback(shutil.rmtree, new, ignore_errors=True)
        yield new
        _swap(folder, earlier, new, old)
        shutil.rmtree(old, ignore_errors=True)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _files_of_model(folder: str, stem: str) -> list[str]:
    """Its configs, and its weights in each form. Transformers and Diffusers share `CONFIG`."""
    stems = _ADAPTER if stem == _ADAPTER else _WHOLE
    weights = rf"{stems}(-[0-9]{{5}}-of-[0-9]{{5}})?\.(safetensors|bin)"
    there = sorted(os.listdir(folder))
    found = {name for name in there if re.fullmatch(rf"{weights}(\.index\.json)?", name)}
    for index in [name for name in found if name.endswith(".json")]:
        with (
            contextlib.suppress(AttributeError, LookupError, TypeError, ValueError),
            open(os.path.join(folder, index), "rb") as file,
        ):
            shards = json.load(file)["weight_map"].values()
            found.update(name for name in shards if name.endswith((".safetensors", ".bin")))
    found.update([ADAPTER_CONFIG] if stem == _ADAPTER else [CONFIG, GENERATION_CONFIG])
    return [n for n in there if n in found and not os.path.isdir(os.path.join(folder, n))]


def _leads_to_weights(name: str) -> bool:
    return not (_SHARD.search(name) or name.endswith(CONFIG))


def _swap(folder: str, earlier: list[str], new: str, old: str) -> None:
    """A reader never finds parts of two models, since what leads to the weights goes first and
    comes last. A kill in between leaves both models whole, but partly in `old` and `new`.
    """
    coming = sorted(os.listdir(new), key=_leads_to_weights)
    same = {n for n in coming if n.endswith(".json") and not _leads_to_weights(n) and n in earlier}
    same = set(filecmp.cmpfiles(folder, new, same, shallow=False)[0])
    coming = [name for name in coming if name not in same]
    going = sorted(set(earlier) - same, key=_leads_to_weights, reverse=True)
    if going == coming and len(coming) == 1:
        going = []  # one rename does it, so there is a model at every moment
    moves = [(os.path.join(folder, name), os.path.join(old, name)) for name in going]
    moves += [(os.path.join(new, name), os.path.join(folder, name)) for name in coming]
    os.makedirs(old, exist_ok=True)
    with contextlib.ExitStack() as undo:
        undo.callback(_remove_if_empty, old)
        for source, destination in moves:
            undo.callback(_move_back, destination, source, is_only=len(moves) == 1)
            os.replace(source, destination)
        undo.pop_all()
    copies.sync_folder(folder)


def _move_back(moved: str, home: str, *, is_only: bool) -> None:
    """Ctrl-C may come before or after the move. A single one has nothing to go back to."""
    if not (is_only or os.path.lexists(home)):
        os.replace(moved, home)
