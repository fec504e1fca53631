"""A checkpoint as the tree that `torch.save` would be given, without reading its dense tensors."""

from __future__ import annotations

import torch

from ...._engine import registry
from ...._engine.decode import Decoder
from ...._engine.kind import Role
from ...._engine.leaf import CPU, META
from ...._engine.options import Options
from ...._engine.placement import Placement, Want
from ...._file.entry import Entry
from ...._file.node import TENSOR_GROUPS, Node
from .. import composite, torch_private

SavedTensors = list[tuple[Node, torch.Tensor]]


class MetaTree:
    """Dense tensors are on the meta device, with the strides and the sharing that were saved."""

    def __init__(self, top: Entry) -> None:
        decoder = Decoder(top.file, Options(placement=Placement(CPU), rebuild=False))
        survey = decoder.survey
        survey.add(top)
        decoder.check()
        # torch needs the values of a sparse or quantized tensor to make it, and so of a generator.
        composites = [node for node in survey.groups if node.type in TENSOR_GROUPS]
        needed = {part for node in composites for _, part in node.items()}
        tensors = [node for node in survey.arrays if node.is_dense]
        needed.update(node for node, role in survey.roles.items() if role is Role.HOST)
        leaf = registry.leaf("tensor", "a torch file")
        decoder.arrays.wants = {n: Want(CPU if n in needed else META, leaf) for n in tensors}
        decoder.read()
        # By the identity of a storage. Its tensors are held, so that no other gets that identity.
        self.tensors_on: dict[int, SavedTensors] = {}
        for node in tensors:
            self._place(node, decoder.arrays.loaded[node])
        self.tree = decoder.decode(top)
        decoder.finish()
        for node in decoder.made.keys() & composites:
            for name, part in composite.split(decoder.made[node])[1].items():
                self._place(node.get(name) or node, part)

    def _place(self, node: Node, tensor: torch.Tensor) -> None:
        identity = torch_private.storage_identity(tensor)
        self.tensors_on.setdefault(identity, []).append((node, tensor))
