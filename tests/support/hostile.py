"""Files in other formats that a stranger could send. The tests and a benchmark share them."""

import gzip
import io
import itertools
import json
import pickle
import random
import struct
import tarfile
import zipfile

import numpy as np


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def torch_file(body, data=bytes(16), compression=zipfile.ZIP_STORED):
    return zipped({"a/data.pkl": b"\x80\x04" + body + b".", "a/data/0": data}, compression)


def opcodes(value):
    pickler = pickle.Pickler(file := io.BytesIO(), 3)
    pickler.fast = True  # without a memo, so that pieces can be joined
    pickler.dump(value)
    return file.getvalue()[2:-1]


def call(name, *args):
    module, _, short = name.rpartition(".")
    return f"c{module}\n{short}\n(".encode() + b"".join(args) + b"tR"


def tensor(offset, shape, strides, count=4):
    saved = (
        opcodes("storage") + b"ctorch\nFloatStorage\n" + b"".join(map(opcodes, ("0", "cpu", count)))
    )
    return call(
        "torch._utils._rebuild_tensor",
        b"(" + saved + b"tQ",
        *map(opcodes, (offset, shape, strides)),
    )


def safetensors_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def npy(shape, descr="<f4"):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def inflating(name, head, size):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(name, "w") as out,
    ):
        out.write(head)
        out.writelines([bytes(1 << 20)] * (size >> 20))
    return file.getvalue()


def overlapping():
    raw = zipped({"0.npy": npy((25_000,)) + bytes(100_000)})
    start, end = raw.index(b"PK\1\2"), raw.index(b"PK\5\6")
    entries = b"".join(raw[start:end].replace(b"0.npy", b"%c.npy" % n) for n in range(48, 112))
    return (
        raw[:start] + entries + struct.pack("<4s4xHHII2x", b"PK\5\6", 64, 64, len(entries), start)
    )


def many_inflating(member, count):
    return zipped({f"{n}.npy": member for n in range(count)}, zipfile.ZIP_DEFLATED)


def bare_npy(header):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header


def looping_tar():
    """The size of its second member leads back to that member's header."""
    (member := tarfile.TarInfo("b")).size = -512
    return tarfile.TarInfo("a").tobuf() + member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)


def respelled_source():
    """Each class is looked for in the same source, since a dot and a slash lead to one file."""
    packages = ("a".join(marks) for marks in itertools.product("./", repeat=12))
    members = b"".join(
        opcodes(each) + f"ca{each}a\nM\n)\x81".encode("latin-1") for each in packages
    )
    source = "class M(Module):\n  __parameters__ = []\n" * 5000
    body = b"\x80\2c" + b"a." * 12 + b"a\nM\n)\x81}(" + members + b"ub."
    return zipped({"a/data.pkl": body, "a/constants.pkl": b"", f"a/code/{'a/' * 12}a.py": source})


def repeated_id(saved):
    head = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + b"N.N."
    return head + opcodes(saved) + b"q\0" + b"h\0Q0" * 50_000 + b"."


DOUBLED = b")" + b"2\x86" * 80  # each tuple holds the one before it twice
_LISTS = b"]" + b"q\x000](h\x00h\x00e" * 80
_MODULE = b"cm\nM\n)\x81}(" + opcodes("_parameters") + b"}" + opcodes("_buffers") + b"}"
_MODULES = (
    b"Nq\x00"
    + (
        b"0"
        + _MODULE
        + opcodes("_modules")
        + b"}("
        + opcodes("a")
        + b"h\x00"
        + opcodes("b")
        + b"h\x00uubq\x00"
    )
    * 60
)
_GZIPPED_ZEROS = gzip.compress(bytes(1 << 20))
_LONG_LIST = b"](" + b"K\x01" * 10_000 + b"eq\x000"

# Bytes that do not compress, and so raise the limits of the file that they are in.
_NOISE = opcodes(random.Random(0).randbytes(90_000).hex()) + b"0"

# Each makes a file that has to be refused.
BOMBS = {
    "deep lists": lambda: torch_file(b"]" * 100_000 + b"a" * 99_999),
    "a deep key": lambda: torch_file(b"})" + b"\x85" * 200_000 + b"Ns"),
    "deep calls": lambda: torch_file(
        b"cbuiltins\nlist\nq\x00" + b"h\x00" * 30_000 + b"]" + b"\x85R" * 30_001
    ),
    "deep JSON": lambda: safetensors_file(b'{"a":' * 100_000),
    "shared lists": lambda: torch_file(_LISTS),
    "a shared key": lambda: torch_file(b"}" + DOUBLED + b"Ns"),
    "a shared member": lambda: torch_file(b"(" + DOUBLED + b"\x91"),
    "shared modules": lambda: torch_file(_MODULES),
    "repeated copies": lambda: torch_file(
        _LONG_LIST + b"(" + call("builtins.list", b"h\x00") * 2000 + b"l"
    ),
    "colliding keys": lambda: torch_file(
        b"}(" + b"".join(opcodes(n * (2**61 - 1)) + b"N" for n in range(20_000)) + b"u"
    ),
    "huge bytes": lambda: torch_file(b"\x8e" + struct.pack("<Q", 2**40)),
    "a huge bytearray": lambda: b"\x80\x05\x96" + struct.pack("<Q", 2**33) + bytes(99),
    "a huge frame": lambda: b"\x80\x05\x95" + struct.pack("<Q", 2**40) + bytes(99),
    "a huge memo": lambda: torch_file(b"Nr\xff\xff\xff\x7f0"),
    "a bytearray by size": lambda: torch_file(call("builtins.bytearray", opcodes(2**33))),
    "a huge storage": lambda: torch_file(tensor(0, (2**38,), (1,), count=2**38)),
    "an expanded tensor": lambda: torch_file(tensor(0, (2**38,), (0,))),
    "a view past the end": lambda: torch_file(tensor(1, (4,), (1,))),
    "strides past the end": lambda: torch_file(tensor(0, (2, 2), (2**40, 1))),
    "a view before the start": lambda: torch_file(tensor(-1, (2,), (1,))),
    "negative strides": lambda: torch_file(tensor(0, (2,), (-1,))),
    "a huge header": lambda: struct.pack("<Q", 2**31) + b"{}" * 40,
    "a huge safetensor": lambda: safetensors_file(
        {"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}
    ),
    "a huge array": lambda: zipped({"w.npy": npy((2**38,))}),
    "a zip bomb of numbers": lambda: inflating("w.npy", npy((2**26,)), 2**28),
    "a zip bomb of opcodes": lambda: torch_file(
        b"(" + b"}" * 20_000_000 + b"l", b"", zipfile.ZIP_DEFLATED
    ),
    "a gzip bomb of numbers": lambda: gzip.compress(npy((2**26,))) + _GZIPPED_ZEROS * 256,
    "a gzip bomb of opcodes": lambda: gzip.compress(b"\x80\4(" + b"}" * 2_000_000 + b"l."),
    "a zip of a bomb of opcodes": lambda: zipped(
        {"a.pt": torch_file(b"(" + b"}" * 20_000_000 + b"l")}, zipfile.ZIP_DEFLATED
    ),
    "opcodes after noise in a zip": lambda: torch_file(
        _NOISE + b"(" + b"}" * 2_800_000 + b"l", b"", zipfile.ZIP_DEFLATED
    ),
    "opcodes after noise in a gzip file": lambda: gzip.compress(
        b"\x80\4" + _NOISE + b"(" + b"}" * 2_800_000 + b"l."
    ),
    "copies after noise and filler in a gzip file": lambda: gzip.compress(
        b"".join([b"\x80\4", _NOISE, opcodes("0" * 2_800_000), _LONG_LIST, b"("])
        + call("builtins.list", b"h\x00") * 1000
        + b"l."
    ),
    "a gzip bomb of JSON": lambda: gzip.compress(
        safetensors_file(b'{"a":[' + b"[]," * 4_000_000 + b"0]}")
    ),
    "a bomb within a gzip file": lambda: gzip.compress(
        torch_file(tensor(0, (2**27,), (0,)), bytes(2**23)), 1
    ),
    "overlapping members": overlapping,
    "many small bombs of opcodes": lambda: many_inflating(
        npy((1,), "|O") + b"(" + b"}" * 250_000 + b"l.", 400
    ),
    "many long headers": lambda: many_inflating(
        bare_npy(
            b"{'descr':[" + b"0," * 4900 + b"],'descr':'f4','fortran_order':False,'shape':(0,)}"
        ),
        2000,
    ),
    "a deep header": lambda: zipped({"w.npy": bare_npy(b"-" * 9000 + b"1")}),
    "a tar that loops": looping_tar,
    "a source under many names": respelled_source,
    "a long id": lambda: repeated_id(
        f"('storage', <class 'torch.FloatStorage'>, '{'0' * 300_000}', 'cpu', 1)"
    ),
    "an id of many parts": lambda: repeated_id(("module", *[None] * 300_000)),
    "a colliding memo": lambda: torch_file(
        b"N" + b"".join(b"p%d\n" % (n * (2**61 - 1)) for n in range(40_000))
    ),
    "a long range": lambda: torch_file(
        call("builtins.range", *map(opcodes, (0, 2**8_000_000, 2**4_000_000 - 1)))
    ),
}

_TOUCH = opcodes("open('ran', 'w')")
# Each would leave the file "ran", or import a module that nothing else does.
PROGRAMS = {
    "os.system": call("os.system", opcodes("touch ran")),
    "eval": call("builtins.eval", _TOUCH),
    "exec by getattr": call(
        "builtins.getattr", call("builtins.__import__", opcodes("builtins")), opcodes("exec")
    )
    + _TOUCH
    + b"\x85R",
    "an import": b"cthis\ns\n",
    "an import from the stack": opcodes("this") + opcodes("s") + b"\x93",
    "an instance": b"(" + opcodes(["touch", "ran"]) + b"isubprocess\nPopen\n",
    "a new object": b"csubprocess\nPopen\n" + opcodes((["touch", "ran"],)) + b"\x81",
    "a tensor's function": call(
        "torch._tensor._rebuild_from_type_v2",
        b"cos\nsystem\n",
        b"ctorch\nTensor\n",
        opcodes(("touch ran",)),
        b"N",
    ),
    "a nested pickle": call(
        "torch.storage._load_from_bytes", opcodes(call("os.system", opcodes("touch ran")) + b".")
    ),
    "a factory": call("collections.defaultdict", b"cos\nabort\n"),
}


def first_torch_file():
    """As torch 0.1 wrote a parameter that is the transposed end of a storage. It is sound."""
    pickled = lambda *values: b"".join(pickle.dumps(each, 2) for each in values)  # noqa: E731
    storage = b"\x80\2(K\1" + opcodes("cpu") + b"ctorch\nFloatStorage\nt."
    parameter = call("torch.nn.parameter.Parameter") + b"(" + opcodes("3") + b"QNN\x88\x89tb"
    members = {
        "storages": pickled(1)
        + storage
        + struct.pack("<q8f", 8, *range(8))
        + pickled([(2, 1, 1, 7)]),
        "tensors": pickled(1, (3, 2, None)) + struct.pack("<6q", 2, 2, 3, 1, 2, 1),
        "pickle": b"\x80\2}" + opcodes("w") + parameter + b"s.",
    }
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()
