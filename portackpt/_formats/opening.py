"""Makes one reader of another library's file, or of an index and its shards."""

from __future__ import annotations

from collections.abc import Callable

from .._errors import FormatError, LimitError, naming
from .._file import grammar
from .._file.node import Node
from .._storage import streams
from . import encoding, indexes, unpacking
from .blobs import Part
from .described import Contents, View
from .pickles.resolver import Resolver
from .reader import FormatReader

Parser = Callable[[Part, Resolver], Contents]

# How many bytes of tensors a file may stand for, by compression or by expanded views: a multiple of
# its size, and a number of bytes beyond that. The last is the remedy.
_IN_MEMORY = 100, 128 << 20, "turn it into a checkpoint with `portackpt convert` first"
_IN_PIECES = 1100, 256 << 20, "read it with its own library and pass the result to portackpt.save"


class Opening:
    """The shards of one index share their limits and their notes."""

    def __init__(self, parser_of: Callable[[Part], Parser | None], in_pieces: bool) -> None:
        self._parser_of, self._growth = parser_of, _IN_PIECES if in_pieces else _IN_MEMORY
        self.resolver = Resolver()
        self.parts: list[Part] = []

    def unpacked(self, part: Part) -> Part:
        """The file that `part` is a compressed form of, or else `part` itself."""
        return unpacking.unpacked(part, lambda total: self._check_growth(total, part.size))

    def file(self, part: Part, parser: Parser | None) -> FormatReader:
        return self._reader(self._parse(part, parser))

    def index(self, f: streams.FileLike, part: Part) -> FormatReader:
        self.resolver.allow(part.size)
        return self._reader(indexes.read(f, part, self._shard, self.resolver.notes))

    def _reader(self, contents: Contents) -> FormatReader:
        return FormatReader(*self.nodes_of(contents), self.parts, self.resolver.notes.lines())

    def nodes_of(self, contents: Contents) -> tuple[list[Node], dict[int | None, View]]:
        nodes, views = encoding.nodes_of(contents, self.resolver)
        self._check_growth(sum(node.nbytes for node in nodes if node.is_dense))
        encoding.finish(nodes)
        grammar.check(nodes)
        return nodes, views

    def _shard(self, location: str, name: str) -> Contents:
        with naming(name):
            part = Part(streams.open_source(location), name, location)
            tree, metadata = self._parse(part, self._parser_of(part))
            return Contents(self.resolver.value(tree), metadata)

    def _parse(self, part: Part, parser: Parser | None) -> Contents:
        if parser is None:
            raise FormatError(
                "expected a safetensors or torch file, but this is neither",
                "if it is a Git LFS pointer, run `git lfs pull`, or else download it again",
            )
        self.parts.append(part)
        self.resolver.add_file(part.packed_size)
        self._check_growth(sum(blob.size for p in self.parts for blob in p.members.values()))
        return parser(part, self.resolver)

    def _check_growth(self, total: int, size: int = 0) -> None:
        size = size or sum(part.packed_size for part in self.parts)
        factor, free, remedy = self._growth
        if total > factor * size + free:
            raise LimitError(
                f"the file's {size:,} bytes expand to {total:,} bytes",
                f"if you trust the file, {remedy}",
            )
