"""A checkpoint as the tree that `torch.save` would be given, without reading its dense tensors."""

from __future__ import annotations

import torch

from ..._backends.torch import composite, torch_private
from ..._engine.decode import Decoder
from ..._engine.kind import Role
from ..._engine.leaf import CPU, META
from ..._engine.placement import Placement
from ..._engine.reading import Options
from ..._engine.trust import Trust
from ..._file import paths
from ..._file.entry import Entry
from ..._file.file import File
from ..._file.node import OBJECT, PLAIN, TENSOR_GROUPS, Node
from . import flat
from .checkpoints import Original
from .notes import Notes

Tensors = list[tuple[Node, torch.Tensor]]


class MetaTree:
    """Dense tensors are on the meta device, with the strides and the sharing that were saved."""

    def __init__(self, original: Original) -> None:
        decoder = Decoder(original.file, Options(placement=Placement(CPU), rebuild=False))
        survey = decoder.survey
        survey.add(original.top)
        decoder.check()
        # torch needs the values of a sparse or quantized tensor to make it, and so of a generator.
        composites = [node for node in survey.groups if node.type in TENSOR_GROUPS]
        needed = {part for node in composites for _, part in node.items()}
        tensors = [node for node in survey.arrays if node.is_dense]
        for node in tensors:
            is_needed = node in needed or survey.roles.get(node) is Role.HOST
            decoder.arrays.overrides[node]["device"] = CPU if is_needed else META
        decoder.read()
        # By the identity of a storage. Its tensors are held, so that no other gets that identity.
        self.tensors_on: dict[int, Tensors] = {}
        for node in tensors:
            self._place(node, decoder.arrays.loaded[node])
        self.tree = decoder.decode(original.top)
        decoder.finish()
        for node in decoder.made.keys() & composites:
            for name, part in composite.split(decoder.made[node])[1].items():
                self._place(node.get(name) or node, part)

    def _place(self, node: Node, tensor: torch.Tensor) -> None:
        identity = torch_private.storage_identity(tensor)
        self.tensors_on.setdefault(identity, []).append((node, tensor))


def note_losses(original: Original, notes: Notes) -> None:
    file, trust = original.file, Trust(())
    if metadata := flat.metadata_of(file):
        notes.add("metadata is not kept", *map(str, metadata))
    for path, node in paths.walk(original.top.stored, original.top.path):
        name = node.attrs.get("class")
        if node.type == "callable":
            name = file.text(node, path)
        if node.get(OBJECT) or node.type == "rng":
            if node is original.top.node or not (
                node.type == "module" and _is_in_module(file, path)
            ):
                notes.add("objects became their state dicts", paths.shown(path))
        elif name and trust.find(str(name), as_value=node.type == "callable") is None:
            notes.add("classes and functions of your own became plain data", paths.shown(path))
        elif node.type == "unsupported":
            notes.add("values that were never stored became None", paths.shown(path))
        for plain in file.texts(node.get(PLAIN), path):
            notes.add(flat.NOT_STATE, paths.join(path, plain))


def _is_in_module(file: File, path: str) -> bool:
    parent = Entry.top(file).follow(path.rpartition("/")[0]) if path else None
    return parent is not None and parent.type == "module"
