"""A folder of files, on a disk or behind a URL."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from . import streams
from .remote import Remote, version_of


class Listed(NamedTuple):
    version: object  # changes when the file does
    is_link: bool
    size: int  # of what a link leads to


def _sync_folder(path: str | Path) -> None:
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class LocalFolder:
    def __init__(self, path: str) -> None:
        # The working directory may change while the run goes on.
        self._path = Path(path).absolute()
        self.name = str(self._path)

    def create(self) -> None:
        missing = [each for each in (self._path, *self._path.parents) if not each.exists()]
        try:
            self._path.mkdir(parents=True, exist_ok=True)
        except FileExistsError as error:
            reason = "expected a folder for checkpoints, but this is none; name a folder"
            raise FileExistsError(errno.EEXIST, reason, error.filename) from None
        for each in missing:
            _sync_folder(each.parent)  # a file is only as durable as the folders above it

    def join(self, name: str) -> str:
        return str(self._path / name)

    def files(self) -> dict[str, Listed]:
        found: dict[str, Listed] = {}
        gone, names = set(), os.listdir(self._path)
        while names:
            name = names.pop()
            try:
                if listed := self._look_at(name):
                    found[name] = listed
            except FileNotFoundError:  # whoever removed it may have put another in its place
                gone.add(name)
                names = list(set(os.listdir(self._path)) - gone - found.keys())
        return found

    def _look_at(self, name: str) -> Listed | None:
        path = self._path / name
        status = path.lstat()
        is_link = stat.S_ISLNK(status.st_mode)
        if is_link and os.path.exists(path):
            status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return None
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        return Listed((status.st_ino, size, status.st_mtime_ns), is_link, size)

    def write(self, name: str, data: bytes) -> None:
        (self._path / name).write_bytes(data)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def remove_tree(self, name: str) -> None:
        """A file or a link, or a folder with all that is in it."""
        path = self._path / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            self.remove(name)


class RemoteFolder:
    def __init__(self, url: str) -> None:
        self._url = url if url.endswith("/") else f"{url}/"
        self._options = streams.options_of(url)
        self.name = streams.name_of(url)

    def _place(self, name: str = "") -> Remote:
        """Looked up each time, since fsspec gives each thread its own connection where it must."""
        place = streams.locate(self.join(name))
        assert isinstance(place, Remote)
        return place

    def create(self) -> None:
        place = self._place()
        if not place.is_object_store:  # where it would make a bucket out of a typing error
            with place.reporting():
                place.system.makedirs(place.path, exist_ok=True)

    def join(self, name: str) -> str:
        return streams.with_options(self._url + name, self._options)

    def files(self) -> dict[str, Listed]:
        place = self._place()
        try:
            with place.reporting():
                place.forget()
                listing = place.system.ls(place.path, detail=True)
        except FileNotFoundError:  # an object store has no empty folders
            return {}
        return {
            posixpath.basename(info["name"]): Listed(
                version_of(info), info["type"] == "link", info["size"] or 0
            )
            for info in listing
            if info["type"] != "directory"
        }

    def write(self, name: str, data: bytes) -> None:
        place = self._place(name)
        with place.reporting():
            place.system.pipe_file(place.path, data)

    def remove(self, name: str) -> None:
        place = self._place(name)
        with contextlib.suppress(FileNotFoundError), place.reporting():
            place.system.rm_file(place.path)

    def remove_tree(self, name: str) -> None:
        """Not with fsspec's `rm`, which would take a name such as "epoch[1]" for a glob."""
        place = self._place(name)
        with contextlib.suppress(FileNotFoundError), place.reporting():
            if place.info()["type"] != "directory":
                place.system.rm_file(place.path)
                return
            for folder, _, files in list(place.system.walk(place.path, topdown=False)):
                for file in files:
                    place.system.rm_file(posixpath.join(folder, file))
                if not place.is_object_store:
                    with contextlib.suppress(FileNotFoundError):  # it went with its last file
                        place.system.rmdir(folder)


Folder = LocalFolder | RemoteFolder


def folder_at(directory: str | os.PathLike[str]) -> Folder:
    path = os.fsdecode(directory)
    place = streams.locate(path)
    return LocalFolder(os.fsdecode(place)) if isinstance(place, bytes) else RemoteFolder(path)
