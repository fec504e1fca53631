"""A bound on the work that shared nodes cause, where the limit on paths does not see it."""

from __future__ import annotations

from .._errors import LimitError
from .._format import paths
from .._format.node import Node

_BYTES_IN_A_STEP = 64


class Budget:
    """As many steps as the format allows paths. What `save` writes stays far below that."""

    def __init__(self, node_count: int) -> None:
        self._left = 1_000_000 + 16 * node_count
        self._copied: set[Node] = set()
        self._flattened: set[Node] = set()
        self._entries: dict[Node, int] = {}

    def spend(self, steps: int, path: str) -> None:
        self._left -= steps
        if self._left < 0:
            raise LimitError(
                f"{paths.shown(paths.logical(path))} repeats shared parts of the file so often "
                "that it stands for far more than the file holds; leave it out with `select`"
            )

    def copy(self, node: Node, path: str) -> None:
        """Something is made from the contents of `node`. The file has paid for doing so once."""
        if node in self._copied:
            items = len(node.children or ()) + (
                node.shape[0] if node.type == "list" and node.shape else 0
            )
            self.spend(items + node.nbytes // _BYTES_IN_A_STEP, path)
        self._copied.add(node)

    def flatten(self, module: Node, path: str) -> None:
        """A module that is reached by a reserved name or a reference becomes a state dict."""
        if module not in self._flattened:
            self._flattened.add(module)
            self.spend(self._count_entries(module), path)

    def _count_entries(self, module: Node) -> int:
        if module not in self._entries:
            self._entries[module] = 1 + sum(
                self._count_entries(child) if child.type == "module" else 1
                for _, child in module.items()
            )
        return self._entries[module]
