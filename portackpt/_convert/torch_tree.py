"""A checkpoint as the tree that `torch.save` would be given, without reading its dense tensors."""

from __future__ import annotations

from typing import Any

import torch

from .._adapters import torch_private
from .._format import paths
from .._format.file import File
from .._format.node import OBJECT, PLAIN, TENSOR_GROUPS, Node
from .._load.job import Job
from .._load.survey import Role, Survey
from .._load.tensors import TensorLoader
from .._tensors import composite
from .._tensors.layout import CPU
from .._tensors.placement import Placement
from .._tree.trust import Trust
from . import flat
from .checkpoints import Original
from .notes import Notes

Tensors = list[tuple[Node, torch.Tensor]]


class Outline(TensorLoader):
    """Dense tensors are on the meta device, with the strides and the sharing that were saved."""

    def __init__(self, original: Original) -> None:
        file = original.file
        super().__init__(file, Placement("cpu"))
        self.devices = {node: torch.device("meta") for node in file.nodes if node.is_dense}
        composites = [node for node in file.nodes if node.type in TENSOR_GROUPS]
        for node in composites:  # torch needs their values to make them
            self.devices.update({part: CPU for _, part in node.items()})
        # By the identity of a storage. Its tensors are held, so that no other gets that identity.
        self.tensors_on: dict[int, Tensors] = {}
        top, path, record = original.top, original.path, original.record
        job = Job(file, Trust(()), self, rebuild=False)
        job.survey.add(top, path, record)
        job.check()
        decoder = job.run()
        self.tree = decoder.decode(top, path, record)
        for node in composites:
            if node in decoder.made:
                for name, part in composite.split(decoder.made[node])[1].items():
                    self._place(node.get(name) or node, part)

    def load(self, survey: Survey) -> dict[Node, Any]:
        # A random generator, too, is made from its state's values.
        self.devices.update({n: CPU for n, role in survey.roles.items() if role is Role.HOST})
        loaded = super().load(survey)
        for node in survey.tensors:
            self._place(node, loaded[node])
        return loaded

    def _place(self, node: Node, tensor: torch.Tensor) -> None:
        identity = torch_private.storage_identity(tensor)
        self.tensors_on.setdefault(identity, []).append((node, tensor))


def note_losses(original: Original, notes: Notes) -> None:
    file, trust = original.file, Trust(())
    if metadata := flat.metadata_of(file):
        notes.add("metadata is not kept", *map(str, metadata))
    for path, node in paths.walk(original.top, original.path):
        name = node.attrs.get("class")
        if node.type == "callable":
            name = file.text(node, path)
        if node.get(OBJECT) or node.type == "rng":
            if node is original.top or not (node.type == "module" and _is_in_module(file, path)):
                notes.add("objects became their state dicts", paths.shown(path))
        elif name and trust.find(str(name), as_value=node.type == "callable") is None:
            notes.add("classes and functions of your own became plain data", paths.shown(path))
        elif node.type == "unsupported":
            notes.add("values that were never stored became None", paths.shown(path))
        for plain in file.texts(node.get(PLAIN), path):
            notes.add(flat.NOT_STATE, paths.join(path, plain))


def _is_in_module(file: File, path: str) -> bool:
    parent = file.find(path.rpartition("/")[0]) if path else None
    return parent is not None and parent[0].type == "module"
