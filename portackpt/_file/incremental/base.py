"""The file that a new one is going to refer to."""

from __future__ import annotations

import hashlib

from ... import _core
from ..._errors import Error, FormatError
from ..._storage import streams
from ..collector import collector_paused
from ..node import Node
from ..storage import BaseStorage
from . import references


class OpenBase:
    """A base with its nodes as they are stored, for comparing a tree with them."""

    def __init__(
        self, location: streams.FileLike, source: bytes | streams.Source, file: _core.SealedFile
    ) -> None:
        self.location, self.source, self.file = location, source, file
        self.name = streams.name_of(location)
        self.digest = hashlib.sha256(file.metadata()).hexdigest()
        with collector_paused():
            self.nodes = file.nodes(Node)


def base_at(earlier: streams.FileLike) -> OpenBase:
    """What a new file may refer to: `earlier`, or else its base, so that there is no chain."""
    name = streams.name_of(earlier)
    try:
        file = _core.SealedFile(source := streams.open_source(earlier))
        if file.features != {references.FEATURE}:
            _core.Reader(file)  # refuses an index of shards
            return OpenBase(earlier, source, file)
        file = file.find_base(storage := BaseStorage(earlier, earlier))
        return OpenBase(*storage.last_opened, file)
    except (FormatError, IsADirectoryError) as error:
        problem = error.problem if isinstance(error, Error) else "it is a folder"
        raise FormatError(
            f"a base has to be one sealed checkpoint, and {name} is not ({problem})",
            "make one of it with `portackpt convert`, or save without `base`",
        ) from None
    except Error as error:
        raise type(error)(
            f"{name} cannot serve as a base: {error.problem}",
            "pass a sound, whole file, or save without `base`",
        ) from None
