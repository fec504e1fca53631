"""Writing one `checkpoint-N` folder."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..._api.background import start_save
from ..._api.save import save
from ..._storage import output
from . import folders
from .lineage import TRAINER_STATE


def _text_of(dump_state: Callable[[str], None]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, TRAINER_STATE)
        dump_state(str(path))
        return (path.read_text("utf-8").rstrip() + folders.OUR_ENDING).encode()


class Draft:
    """Collects what the Trainer would have written to several files, and writes it to one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.tree: dict[str, Any] = {}
        self.exclude: list[str] = []
        # What the stock Trainer left at this step in an earlier run, and when it was written.
        self._stale = {file: file.stat().st_mtime_ns for file in folders.stock_files(self.folder)}

    def write(self, dump_state: Callable[[str], None]) -> None:
        save(self.tree, self.folder / folders.FILE, exclude=self.exclude)
        self._finish(_text_of(dump_state))

    def start(self, dump_state: Callable[[str], None], then: Callable[[], None]) -> Future[None]:
        """`then` runs on the save's thread, once the folder is durable."""
        finish = functools.partial(self._finish, _text_of(dump_state), then)
        file = self.folder / folders.FILE
        return start_save(self.tree, file, None, self.exclude, True, None, finish)

    def _finish(self, state: bytes, then: Callable[[], None] = lambda: None) -> None:
        (self.folder / folders.ARGUMENTS).unlink(missing_ok=True)  # from here on, `is_ours` holds
        for file in folders.stock_files(self.folder):
            if self._stale.get(file) == file.stat().st_mtime_ns:
                file.unlink()
        with output.replacing(str(self.folder / TRAINER_STATE)) as marker:
            marker.write(state)
        then()
