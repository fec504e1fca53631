"""One load from start to end: survey, check, read, decode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._format.file import File
from .._format.node import Node
from .._tree import optimizers
from .._tree.trust import Trust
from . import refusals
from .decoder import Decoder
from .survey import Survey
from .tensors import TensorLoader


class Job:
    """Add nodes to `survey`, then `check`, then `run`; the decoder then has their objects."""

    def __init__(
        self,
        file: File,
        trust: Trust,
        loader: TensorLoader,
        *,
        rebuild: bool = True,
        given: Mapping[Node, Any] | None = None,
    ) -> None:
        self._file, self._trust, self._rebuild = file, trust, rebuild
        self._given = {} if given is None else given  # nodes whose objects exist already
        self.loader = loader
        self.survey = Survey(file, rebuild=rebuild, given=self._given)

    def check(self) -> None:
        """Raises if something cannot or may not be rebuilt. Nothing has been read yet."""
        self.survey.finish()
        if self._rebuild:
            self._trust.require(self.survey.names)

    def datasets(self) -> list[Node]:
        return [*self.survey.tensors, *self.survey.values]

    def run(self) -> Decoder:
        loaded = self.loader.load(self.survey)
        decoder = Decoder(self._file, self._trust, self.loader, loaded, rebuild=self._rebuild)
        decoder.made.update(self._given)
        return decoder

    def load(self, node: Node, path: str, record: Node | None = None) -> Any:
        """All the steps, for one node."""
        self.survey.add(node, path, record)
        self.check()
        return self.decode(node, path, record)

    def decode(self, node: Node, path: str, record: Node | None = None) -> Any:
        decoder = self.run()
        made = decoder.decode(node, path, record)
        for optimizer, where in decoder.optimizers:
            try:
                optimizers.settle(optimizer, where)
            except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
                why = "its groups, options or state are not as torch keeps them"
                raise refusals.cannot_rebuild(where, why) from error
        self.loader.placement.warn_of_fallback(self._file.name)
        return made
