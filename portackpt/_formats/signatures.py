"""The one table of what a file's first bytes say that it is, with a way on if we do not read it.

The core names what is no format at all: an empty file, a web page, a Git LFS pointer and text.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from .._errors import FormatError

HEAD_SIZE = 512


class Signature(NamedTuple):
    name: str  # as a message calls such a file
    pattern: bytes
    remedy: str = ""  # for where it cannot be read

    def refusal(self, within: str = "") -> FormatError:
        return FormatError(f"this is {self.name}{within}, which portackpt cannot read", self.remedy)


def _save(values: str) -> str:
    return f"pass {values} to portackpt.save"


_UNPACK = "unpack it with `{}`, and open the result"
_SOURCE = "save the state dict of the model that it was made from"
_ITS_LIBRARY = _save("the arrays that its own library reads")
_BY_JOBLIB = "if you trust it, " + _save("joblib.load(f)")

SAFETENSORS = Signature("a safetensors file", rb".{4}\0{4}[ \t\r\n]*\{")
ZIP = Signature("a zip archive", rb"PK(.?[\0-\x08]|\Z)")  # also with one wrong byte in its mark
NPY = Signature("a .npy file", rb"\x93NUMPY")
# Before protocol 2 a pickle has no mark, so it is known by torch's number, a container or a class.
PICKLE = Signature(
    "a pickle",
    rb"\x80|L119547037146038801333356|(\([dl]|c[\w.]+\n\w+\n)p\d+\n|([]}]|c[\w.]+\n\w+\n)q[\x00\x01]",
)
TAR = Signature("a tar archive", rb".{257}ustar(  )?\0")
GZIP = Signature("a gzip file", rb"\x1f\x8b\x08", _UNPACK.format("gunzip"))
HDF5 = Signature("an HDF5 file", rb"\x89HDF\r\n\x1a\n", "pass that file directly")
# joblib puts raw arrays between a pickle's opcodes, so the unpickler knows it by a class's name.
JOBLIB = Signature("a joblib file", rb"ZF0x", _BY_JOBLIB)

# The first that matches counts. The length that starts a safetensors file can look like any other.
_TABLE = (
    *(SAFETENSORS, HDF5, ZIP, NPY, TAR, PICKLE, GZIP, JOBLIB),
    Signature(
        "a GGUF model",
        rb"GGUF[\0-\x08]",
        _save("{t.name: numpy.array(gguf.dequantize(t.data, t.tensor_type)) for t in "
              "gguf.GGUFReader(f).tensors}"),
    ),
    Signature("a GGML model", rb"(lmgg|fmgg|tjgg)...\0", _SOURCE),
    Signature(
        "a MessagePack file, such as Flax writes",
        rb"([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[ -~]",
        _save('flax.serialization.msgpack_restore(open(f, "rb").read())'),
    ),
    Signature(
        "a TensorFlow SavedModel",
        rb"\x08\x01\x12",
        _save("the arrays that tf.train.load_checkpoint reads from variables/variables beside it"),
    ),
    Signature(
        "an ONNX model",
        rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",
        _save("{t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(f).graph.initializer}"),
    ),
    Signature("a TensorFlow Lite model", rb"...\0TFL3", _SOURCE),
    Signature("an ExecuTorch program", rb"...\0ET\d\d", _SOURCE),
    Signature("a PyTorch Mobile model", rb"...\0PTMF", _SOURCE),
    Signature("a Lua Torch file", rb"\x04\0{3}\x01\0{3}\x03\0{3}V 1", _ITS_LIBRARY),
    Signature("an MXNet file", rb"\x12\x01\0{14}", _ITS_LIBRARY),
    Signature(
        "a part of an Orbax or TensorStore folder",
        rb"\x0c\xdb(\x3a\x2a|\x20\xde)",
        _save("the tree that Orbax restores from the folder"),
    ),
    Signature("a MATLAB file", rb"MATLAB 5\.0", _save("scipy.io.loadmat(f, simplify_cells=True)")),
    Signature("a Parquet table", rb"PAR1\x15", _save("pandas.read_parquet(f)")),
    Signature("an Arrow table", rb"ARROW1\0", _save("pandas.read_feather(f)")),
    Signature(
        "a zlib stream, such as joblib writes",
        rb"\x78(\x01|\x9c|\xda|\x5e.{0,62}[^\t\n\r -~])",  # text can start with "x^"
        _BY_JOBLIB,
    ),
    Signature("a bzip2 file", rb"BZh[1-9]1AY&SY", _UNPACK.format("bunzip2")),
    Signature("an xz or LZMA file", rb"\xfd7zXZ\0|\x5d\0\0", _UNPACK.format("xz -d")),
    Signature("a Zstandard file", rb"\x28\xb5\x2f\xfd", _UNPACK.format("unzstd")),
    Signature("an LZ4 file", rb"\x04\x22\x4d\x18", _UNPACK.format("lz4 -dm")),
    Signature("a 7-Zip archive", rb"7z\xbc\xaf\x27\x1c", _UNPACK.format("7z x")),
    Signature("a RAR archive", rb"Rar!\x1a\x07", _UNPACK.format("unrar x")),
)  # fmt: skip

# Zip archives that are of no use when they are unpacked, by the name of any member.
_BY_MEMBER = (
    Signature(
        "a program from torch.export",
        rb"(.*/)?(archive_format|serialized_exported_program\.json)$",
        "if you trust it, " + _save("torch.export.load(f).state_dict"),
    ),
    Signature(
        "a torch.package archive",
        rb".*/\.data/extern_modules$",
        "if you trust it, " + _save("the objects that torch.package.PackageImporter(f) loads"),
    ),
    Signature(
        "a Keras model",
        rb"model\.weights\.h5$",
        "unzip it, and open model.weights.h5 with foreign=True",
    ),
)


def of(head: bytes) -> Signature | None:
    """What a file is, given its first `HEAD_SIZE` bytes."""
    return next((each for each in _TABLE if re.match(each.pattern, head, re.S)), None)


def of_archive(names: list[str]) -> Signature | None:
    """What a zip archive is, given its members' names."""
    lines = "\n".join(name[-HEAD_SIZE:] for name in names).encode(errors="replace")
    return next((each for each in _BY_MEMBER if re.search(b"^" + each.pattern, lines, re.M)), None)
