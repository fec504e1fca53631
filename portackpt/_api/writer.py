"""`Writer`: a checkpoint from tensors that are never all in memory at once."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from .._engine.encode import Encoder, SavePhase
from .._errors import MismatchError, UnsupportedError, naming
from .._file import names
from .._file.node import TENSORS, Node, datasets_under
from .._file.writer import check_suffix, core_writer, write_data
from .._storage import pending, streams
from .save import checked_metadata, refuse_objects_in_metadata


class Writer:
    """Writes a checkpoint one tensor at a time.

    Use it for a checkpoint that is larger than memory. The file appears only
    when it is committed. A `with` block commits it at the end, or discards it
    if the block raises. The result loads as nested dicts. Tensors that are
    added separately are stored separately, even if they are tied. Several
    threads may share one writer.

    Args:
        f: The destination: a local path or a seekable binary file object.
        metadata: A mapping of plain values, which `open` can read without
            loading the rest.
        fsync: If False, the save is faster but may not survive a power cut.
        compress: If True, tensors are compressed without loss.

    Raises:
        UnsupportedError: `f` is a remote URL, or a file object that cannot seek
            or is open for appending.
        OSError: The file cannot be written.

    Examples:
        >>> import portackpt, torch
        >>> with portackpt.Writer("large.h5") as writer:
        ...     for n in range(2):
        ...         writer.add(f"layer{n}/bias", torch.zeros(2))
        >>> portackpt.load("large.h5")["layer1"]
        {'bias': tensor([0., 0.])}
    """

    def __init__(
        self,
        f: streams.FileLike,
        *,
        metadata: Mapping[str, Any] | None = None,
        fsync: bool = True,
        compress: bool = False,
    ) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()
        self._name = streams.name_of(f)
        check_suffix(self._name)
        place = streams.locate(f)
        if not (_can_go_back(f) if place is None else isinstance(place, bytes)):
            raise UnsupportedError(
                "a Writer has to go back to the start of the file, which this "
                "destination cannot do",
                "write to a local file, or use `save`",
                file=self._name,
            )
        pending.queue.wait_for(f)
        self._root = Node({}, {})
        self._storages = 0
        with naming(self._name):
            encoder = Encoder()
            encoder.add_metadata(self._root, checked_metadata(metadata))
            refuse_objects_in_metadata(self._root)
            self._finish(encoder, self._root)
            self._stack: contextlib.ExitStack | None = contextlib.ExitStack()
            self._core = self._stack.enter_context(core_writer(f, fsync, compress))
        self._write(self._root)

    def __enter__(self) -> Writer:
        """Return the writer itself."""
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Commit the file, or discard it if the block raised."""
        if error is not None:
            self.discard()
        elif self._stack is not None:
            self.commit()

    def add(self, path: str, value: Any) -> None:
        """Write one value now, so that its memory can be freed.

        Args:
            path: Where the value goes, such as "model/head/weight". The dicts
                above it are created as needed.
            value: A tensor, an array or a plain value.

        Raises:
            MismatchError: A value has already been added at `path` or above it.
            UnsupportedError: The value cannot be stored, or holds an optimizer.
            ValueError: The writer is closed, or a part of `path` is empty or
                too long.
            OSError: The write failed. The writer then discards the file.

        Examples:
            >>> import portackpt, torch
            >>> with portackpt.Writer("run.h5") as writer:
            ...     writer.add("model/bias", torch.ones(2))
            ...     writer.add("step", 3)
            >>> portackpt.load("run.h5")
            {'model': {'bias': tensor([1., 1.])}, 'step': 3}
        """
        with self._turn():
            self._add(path, value)

    def _add(self, path: str, value: Any) -> None:
        self._require_open()
        with naming(self._name):
            steps = self._free_steps(path)
            holder, encoder = Node({}, {}), Encoder(folds=True)
            encoder.link(holder, steps[-1], value, "/".join(steps))
            if encoder.agenda.drop(SavePhase.OPTIMIZERS):
                raise UnsupportedError(
                    f"{path} holds an optimizer, which a Writer cannot match with its model",
                    "save both with `portackpt.save`, or add the optimizer's state_dict()",
                )
            self._finish(encoder, holder)
        self._write(holder)
        group: Any = self._root
        for step in steps[:-1]:
            group = group.children.setdefault(step, Node({}, {}))
        for name, child in (holder.children or {}).items():
            if name == TENSORS and group.get(TENSORS):
                group.children[name].children.update(child.children)
            else:
                group.children[name] = child

    def commit(self) -> None:
        """Finish the file, put it in place and close the writer.

        Raises:
            ValueError: The writer has already been committed or discarded.
            OSError: The file cannot be written.

        Examples:
            >>> import portackpt
            >>> writer = portackpt.Writer("run.h5")
            >>> writer.add("step", 3)
            >>> writer.commit()
            >>> portackpt.load("run.h5")
            {'step': 3}
        """
        with self._turn():
            stack = self._require_open()
            with self._discarding_on_error():
                write_data(self._core, self._core.add(self._root, True), None)
            self._stack = None
            with naming(self._name):
                stack.close()

    def discard(self) -> None:
        """Close the writer, and leave the destination path as it was.

        It does nothing if the writer is closed already.

        Examples:
            >>> import os, portackpt
            >>> writer = portackpt.Writer("run.h5")
            >>> writer.add("step", 3)
            >>> writer.discard()
            >>> os.path.exists("run.h5")
            False
        """
        with self._turn():
            stack, self._stack = self._stack, None
            if stack is not None:
                stack.__exit__(_Discarded, _Discarded(), None)

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """A forked child may find the lock held. It needs none, since the core refuses it."""
        return self._lock if os.getpid() == self._process else contextlib.nullcontext()

    def _require_open(self) -> contextlib.ExitStack:
        if self._stack is None:
            raise ValueError(
                f"{self._name}: the writer is closed, because it was committed or discarded; "
                "make a new Writer"
            )
        return self._stack

    def _free_steps(self, path: str) -> list[str]:
        if not isinstance(path, str):
            raise TypeError(f"`add` takes a path such as 'model/a/weight', not {path!r}")
        given = path.strip("/").split("/")
        steps = [name for step in given if step and (name := names.name_of(names.key_of(step)))]
        if len(steps) != len(given):
            raise ValueError(
                f"{self._name}: {path!r} has a name that is empty or too long; "
                "pass a path such as 'model/a/weight'"
            )
        node: Node | None = self._root
        for count, step in enumerate(steps, 1):
            node = node.get(step) if node else None
            if node is not None and (node.id is not None or count == len(steps)):
                raise MismatchError(
                    f"cannot add {path}: {'/'.join(steps[:count])} is written already",
                    "use another path",
                )
        return steps

    def _finish(self, encoder: Encoder, holder: Node) -> None:
        """Each encoder numbers overlapping tensors from zero, but the numbers span the file."""
        encoder.finish(holder)
        overlapping = [node for node in datasets_under(holder) if "storage" in node.attrs]
        for node in overlapping:
            node.attrs = {**node.attrs, "storage": node.attrs["storage"] + self._storages}
        self._storages += len(overlapping)

    def _write(self, holder: Node) -> None:
        with self._discarding_on_error():
            for name, child in (holder.children or {}).items():
                for node in (child.children or {}).values() if name == TENSORS else [child]:
                    write_data(self._core, self._core.add(node, False), None)
        for node in datasets_under(holder):
            node.data = None

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        """After a failed write the file has a hole, so it must never be committed."""
        try:
            with naming(self._name):
                yield
        except BaseException:
            self.discard()
            raise


class _Discarded(Exception):
    """Thrown into the open destination, which then cleans up as after any failure."""


def _can_go_back(file: Any) -> bool:
    """A file that is open for appending seeks, and then writes at its end all the same."""
    return bool(getattr(file, "seekable", bool)()) and "a" not in str(getattr(file, "mode", ""))
