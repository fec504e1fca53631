"""Adds what is missing to spec/vectors/. `make vectors` runs it."""

import hashlib
import io
import struct
import tempfile
from pathlib import Path

import torch
from spec.spec_writer import Dataset, Group, floats, integer, text, write

import portackpt
from portackpt import _core
from spec import (
    column_files,
    compressed_files,
    delta_files,
    h5py_reader,
    incremental_files,
    invalid_files,
    rank_files,
    sharded_files,
    vector_libraries,
    vector_training,
    vector_values,
)

VECTORS = Path(__file__).parents[2] / "spec/vectors"


def saved(make, **options):
    def contents():
        file = io.BytesIO()
        portackpt.save(make(), file, **options)
        return file.getvalue()

    return contents


SMALL_FLOATS = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
SMALL_FLOATS += ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]


def dtypes():
    names = [name for name in _core.DTYPES if name not in ("string", "bcomplex32", *SMALL_FLOATS)]
    return {name: vector_values.tensor_of(name) for name in names}


def bcomplex32():
    return write({"bcomplex32": Dataset("uint32", (4,), bytes(range(16)), {"dtype": "bcomplex32"})})


def small_floats():
    return write({n: Dataset("uint8", (16,), bytes(range(16)), {"dtype": n}) for n in SMALL_FLOATS})


def other_writer():
    """Forms that the specification allows and the Python writer does not choose."""
    links = {
        "blocks": floats(*range(40)),
        "from_gpu": floats(1, attrs={"device": "cuda:7"}),
        "in_data": integer(7, inline=False),
        "inline": floats(1, 2, inline=True),
        "julia": Group({"a": text("b")}, {"julia": "Dict{Symbol}"}),
        "module": Group({"weight": floats(3)}, {"type": "module"}),
        "packed": Dataset("int64", (2,), struct.pack("<2q", 1, 2), {"type": "tuple"}, inline=True),
        "padded": text("abc", width=8),
        "path": Group({"text": text("C:\\a")}, {"type": "windows_path"}),
        "unpacked": Group({str(i): integer(i) for i in range(16)}, {"type": "list"}),
    }
    return write(links, {"required_features": ""})


def later_additions():
    known = Group({"w": floats(1, attrs={"x-unknown": (1, 2)}), ".x-unknown": integer(1)})
    links = {
        "known": known,
        "new_dtype": Dataset("uint8", (), b"1", {"dtype": "x-unknown"}),
        "new_type": Group({}, {"type": "x-unknown"}),
    }
    return write(links, {"x-unknown": "a"})


def pickled_call():
    arguments = Group({"0": text("ls")}, {"type": "tuple"})
    return write({"x": Group({"args": arguments, "function": text("os.system")}, {"type": "call"})})


def edited_module():
    parts = Group({".edited": text("its tensors were reshaped", "unsupported")})
    attrs = {"type": "module", "class": "torch.nn.Linear", "syncs_buffers": 1}
    return write({"model": Group({"weight": floats(3), ".object": parts}, attrs)})


def converted_pickle():
    with tempfile.TemporaryDirectory() as folder:
        torch.save(vector_training.pickled(), source := Path(folder, "in.pt"))
        portackpt.convert(source, result := Path(folder, "out.h5"))
        return result.read_bytes()


def missing_strings():
    """A StringDType array of "a" and None."""
    none = Dataset("uint8", (0,), b"", {"type": "none"})

    def false():
        return Dataset("bool", (), b"\0", {"type": "bool"}, inline=True)

    options = {"description": text("T"), ".coerce": false(), ".na_object": none}
    fields = {
        "data": Group({"0": text("a"), "1": none}, {"type": "list"}),
        "dtype": Group(options, {"type": "numpy_dtype"}),
        "scalar": false(),
        "shape": Group({"0": integer(2)}, {"type": "tuple"}),
    }
    return write({"x": Group(fields, {"type": "numpy_other"})})


def sharded():
    """The files of one directory, by name. Each of two shards has one column of `w`."""
    files = {}
    for rank in range(2):
        name = f"shard-{rank}-{rank + 10:032x}.h5"
        column = Dataset("float32", (2, 1), struct.pack("<2f", rank, rank + 2))
        files[name] = write({f"w@0,{rank}": column}, {"shard": name})
    chunks = {
        "boxes": Dataset("int64", (2, 2, 2), struct.pack("<8q", 0, 0, 2, 1, 0, 1, 2, 1)),
        "shards": Dataset("uint32", (2,), struct.pack("<2I", 0, 1)),
    }
    lines = {"files": "\n".join(files), "keys": "step\nw", "paths": "step\nw"}
    links = {
        "step": integer(3),
        "w": Group(chunks, {"type": "sharded", "dtype": "float32", "shape": (2, 2)}),
        ".shards": Group({name: text(each) for name, each in lines.items()}, {"save_id": "1"}),
    }
    return {**files, "index.h5": write(links, {"required_features": "shards", "flattened": 1})}


def valid_files():
    """A function for each, since an existing one is not made again."""
    training = vector_training
    trees = [*vector_values.TREES, dtypes, training.modules, training.not_rebuildable]
    trees += [training.optimizers, training.stateful, training.generators, training.helpers]
    files = {make.__name__: saved(make) for make in (*trees, *vector_libraries.TREES)}
    files["configs_as_objects"] = vector_libraries.configs_as_objects
    files["converted_pickle"] = converted_pickle
    files["training"] = saved(lambda: training.train(training.untrained(), 3), metadata={"run": 1})
    forged = bcomplex32, small_floats, other_writer, later_additions, pickled_call, missing_strings
    files |= {make.__name__: make for make in forged}
    files |= {"ranks": rank_files.merged, "distinct": rank_files.distinct}
    files |= {make.__name__: make for make in (*compressed_files.VALID, edited_module)}
    return {name.replace("_", "-"): contents for name, contents in files.items()}


def pin(folder, name, contents):
    """Raises FileExistsError rather than replace a vector."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("xb") as file:
        file.write(contents)
    with (folder / "SHA256SUMS").open("a") as sums:
        sums.write(f"{hashlib.sha256(contents).hexdigest()}  {name}\n")


def main(folder=VECTORS):
    sums = folder / "SHA256SUMS"
    pinned = sums.read_text() if sums.exists() else ""
    for name, contents in valid_files().items():
        if f" valid/{name}.h5\n" not in pinned:
            pin(folder, f"valid/{name}.h5", contents())
            listing = h5py_reader.listing(folder / f"valid/{name}.h5")
            pin(folder, f"valid/{name}.txt", listing.encode())
    with_others = {
        "columns": column_files.FILES,
        "incremental": incremental_files.FILES | delta_files.FILES,
        "directories": sharded_files.FILES | rank_files.FILES | delta_files.DIRECTORIES,
    }
    for directory, files in {"sharded": sharded(), **with_others}.items():
        for name, contents in files.items():
            if f" {directory}/{name}\n" not in pinned:
                pin(folder, f"{directory}/{name}", contents)
    rows = []
    refused = invalid_files.all_files() | compressed_files.refused()
    for name, (verdict, words, contents) in refused.items():
        (folder / f"invalid/{name}.h5").write_bytes(contents)
        rows.append(f"{name}\t{verdict}\t{words}\n")
    (folder / "invalid/verdicts.txt").write_text("".join(rows))


if __name__ == "__main__":
    main()
