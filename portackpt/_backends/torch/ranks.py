"""The ranks of a process group, and connections between them that training does not use."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._storage.ranks import Ranks
from . import torch_private

_BY_GROUP: weakref.WeakKeyDictionary[Any, Ranks] = weakref.WeakKeyDictionary()


def ranks_of(group: Any) -> Ranks:
    """None is the default group. Nothing is sent until the first call."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "`collective` takes True, False, None or a process group that this rank is in, not "
            f"{group!r}"
        )
    if group.size() == 1:
        return Ranks()
    if group not in _BY_GROUP:
        place = group.rank(), group.size()
        ranks = _BY_GROUP[group] = Ranks(*place, _Gloo(group, "calls"))
        ranks.background = Ranks(*place, _Gloo(group, "background"))
    return _BY_GROUP[group]


class _Gloo:
    """A gloo group beside the caller's, whose collectives may be running, or be on a GPU."""

    def __init__(self, group: Any, name: str) -> None:
        self._place, self._name = (group.rank(), group.size()), name
        self._store, self._timeout = torch_private.store_and_timeout(group)
        self._group: Any = None
        self._connections = 0

    def _connected(self) -> Any:
        if self._group is None:
            self._connections += 1
            prefix = f"portackpt/{self._name}/{self._connections}"
            store = dist.PrefixStore(prefix, self._store)  # type: ignore[attr-defined]
            self._group = dist.ProcessGroupGloo(store, *self._place, self._timeout)
        return self._group

    def close(self) -> None:
        self._group = None

    def send(self, messages: Mapping[int, bytes]) -> None:
        data = {
            each: torch.frombuffer(bytearray(each), dtype=torch.uint8)
            for each in {*messages.values()}
        }
        sizes = {rank: torch.tensor([len(each)], device="cpu") for rank, each in messages.items()}
        self._transfer("send", sizes)
        self._transfer("send", {rank: data[each] for rank, each in messages.items()})

    def receive(self, senders: Sequence[int]) -> list[bytes]:
        sizes = {rank: torch.tensor([0], device="cpu") for rank in senders}
        self._transfer("recv", sizes)
        data = {r: torch.empty(int(n), dtype=torch.uint8, device="cpu") for r, n in sizes.items()}
        self._transfer("recv", data)
        return [each.numpy().tobytes() for each in data.values()]

    def _transfer(self, direction: str, tensors: dict[int, torch.Tensor]) -> None:
        start = getattr(self._connected(), direction)
        for work in [start([tensor], rank, 0) for rank, tensor in tensors.items()]:
            work.wait(self._timeout)


def first_to_claim(name: str) -> int:
    """The first rank that has called this with `name`. The others need not call it."""
    store, own = torch_private.store_and_timeout(dist.group.WORLD)[0], dist.get_rank()
    try:
        return int(store.compare_set(f"portackpt/claims/{name}", "", str(own)))
    except RuntimeError:  # the process that held the store has ended
        return own


def on_any_rank(flag: bool, group: Any = None) -> bool:
    """A collective if there is a process group, so every rank has to call it."""
    if not (dist.is_available() and dist.is_initialized()):
        return flag
    # The config reads like "cpu:gloo,cuda:nccl". NCCL alone takes no CPU tensor.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    vote = torch.tensor([int(flag)], device="cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(vote, dist.ReduceOp.MAX, group)
    return bool(vote)
