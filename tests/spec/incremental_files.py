"""The vectors of spec/incremental.md, made from that page alone."""

from spec.spec_base import digest_of
from spec.spec_writer import Group, floats, integer, write


def in_base(path="layer/w", shape=(20,), **attrs):
    return Group({}, {"type": "in_base", "dtype": "float32", "shape": shape, "path": path, **attrs})


def referring(links, base=None, **attrs):
    pin = {"base_name": "base.h5", "base_sha256": digest_of(base or BASE)}
    return write(links, {"required_features": "base", **pin, **attrs})


BASE = write(
    {
        "layer": Group({"w": floats(*range(20), attrs={"device": "cuda:7"})}),
        "small": floats(1, inline=True),
        ".x-unknown": floats(5, 6),
    }
)
VALID = referring(
    {
        "array": in_base(".x-unknown", (2,), dataset_type="ndarray"),
        "equal": in_base(),
        "own": floats(7),
        "step": integer(3),
        "tied": (_tied := in_base(parameter=1, requires_grad=1)),
        "w": _tied,
    }
)
# Each has its verdict and words of portackpt's message.
REFUSED = {
    "base-missing": (
        "damaged",
        "none.h5 is missing",
        referring({"w": in_base()}, base_name="none.h5"),
    ),
    "base-replaced": ("damaged", "is not the base", referring({"w": in_base()}, VALID)),
    "chain": (
        "invalid",
        "has a base itself",
        referring({"w": in_base("own", (1,))}, VALID, base_name="valid.h5"),
    ),
    "digest-short": ("invalid", "no SHA-256", referring({"w": in_base()}, base_sha256="ab")),
    "inline-dataset": (
        "invalid",
        "no float32[1] at small",
        referring({"w": in_base("small", (1,))}),
    ),
    "name-with-slash": (
        "invalid",
        "not a bare",
        referring({"w": in_base()}, base_name="../incremental/base.h5"),
    ),
    "other-shape": ("invalid", "no float32[4, 5] at", referring({"w": in_base(shape=(4, 5))})),
    "path-missing": ("invalid", "no float32[20] at layer/v", referring({"w": in_base("layer/v")})),
    "too-large": ("limit", "larger than", referring({"w": in_base(shape=(2**60,))})),
    "too-many": ("limit", "more than 16", referring({str(n): in_base() for n in range(17)})),
}
FILES = {
    "base.h5": BASE,
    "valid.h5": VALID,
    "spaced-features.h5": referring({"w": in_base()}, required_features=" base  base "),
    **{f"{name}.h5": contents for name, (*_, contents) in REFUSED.items()},
    "verdicts.tsv": "".join(
        f"{name}\t{row[0]}\t{row[1]}\n" for name, row in REFUSED.items()
    ).encode(),
}
