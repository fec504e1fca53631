"""Edits of a tree of nodes. The core's writer refuses those that the C++ reader would."""

import math

from portackpt import _core
from portackpt._engine.trust import DEFAULT
from portackpt._file.node import Node
from support import forging
from support.kinds import TYPES

NUMBERS = [
    -(2**63),
    -(2**31),
    -2,
    -1,
    0,
    1,
    2,
    3,
    7,
    64,
    625,
    10**9,
    2**31,
    2**40,
    2**62,
    2**63 - 1,
]
FORBIDDEN = ["os.system", "builtins.eval", "torch.load", "this.s", "torch.nn.os.system", "a..b"]
TEXTS = ["", ".", "/", "meta", "cuda:9", "cpu:1", "xla", "own", "name", "O", "T", "S0", "V0", "%FF"]
VALUES = [None, True, -0.0, math.nan, math.inf, 1j, b"\xff", 2**20_000, *NUMBERS, *TEXTS]
NAMES = [
    "__class__",
    "__dict__",
    "__del__",
    "forward",
    "items",
    "keys",
    "to",
    "detach",
    "@1",
    "@=a",
]
NAMES += ["_modules", "_parameters", "_forward_hooks", "_patch_step_function", "a.b", "a.", "%"]


def places(root):
    """Each link once, as its group, its name and a path to it."""
    found, seen, pending = [], {root}, [(root, "")]
    while pending:
        group, prefix = pending.pop()
        for name, child in group.children.items():
            found.append((group, name, prefix + name))
            if child.children is not None and child not in seen:
                seen.add(child)
                pending.append((child, f"{prefix}{name}/"))
    return found


class Mutator:
    """Draws its words from `corpus`, so whatever a sample uses is also tried everywhere else."""

    def __init__(self, corpus, texts=()):
        self._values = [*VALUES, *texts]
        links = [(name, group.children[name]) for root in corpus for group, name, _ in places(root)]
        self._donors = [node for _, node in links]
        self._names = sorted({name for name, _ in links}) + NAMES
        self._reserved = [name for name in self._names if name[0] == "."]
        self._attrs = sorted(
            {pair for node in self._donors for pair in node.attrs.items()}, key=str
        )
        self._types = sorted({*TYPES, *(node.type for node in self._donors), "value"})
        self._edits = [getattr(self, name) for name in dir(self) if name.startswith("_edit_")]

    def mutated(self, root, random):
        self._random, self._pick = random, random.choice
        root = forging.copied(root)
        for _ in range(self._pick([1, 1, 1, 2, 2, 3, 6])):
            self._places = places(root)
            if self._places:
                group, name, _ = self._pick(self._places)
                self._pick(self._edits)(group, name, group.children[name])
        return root

    def _numbers(self, like):
        numbers = list(like) if isinstance(like, tuple) else []
        at = self._random.randint(0, max(0, len(numbers) - 1))
        numbers[at : at + self._pick([0, 1, 1, 1])] = [self._pick(NUMBERS)] * self._pick([0, 1, 1])
        return tuple(numbers)

    def _callable_name(self):
        return self._pick(self._pick([FORBIDDEN, list(DEFAULT.homes), list(DEFAULT.homes)]))

    def _edit_attribute(self, group, name, node):
        node = self._pick([node, node, node, group])
        own = list(node.attrs.items())
        key, old = self._pick(own if own and self._random.random() < 0.6 else self._attrs)
        alike = [value for each, value in self._attrs if each == key] or [0]
        node.attrs[key] = self._pick(
            [self._pick(alike), self._pick(NUMBERS), self._pick(TEXTS), self._numbers(old)]
        )

    def _edit_out_attribute(self, group, name, node):
        if node.attrs:
            del node.attrs[self._pick(list(node.attrs))]

    def _edit_type(self, group, name, node):
        self._pick([node, node, group]).attrs["type"] = self._pick(self._types)

    def _edit_class(self, group, name, node):
        named = [each for each, _, _ in self._places if "class" in each.attrs]
        self._pick([node, *named]).attrs["class"] = self._callable_name()

    def _edit_layout(self, group, name, node):
        node.attrs["strides"] = tuple(self._pick([0, 1, 2, *NUMBERS]) for _ in node.shape)
        if self._pick([False, True]):
            node.attrs.update(storage=self._pick([0, 1]), storage_offset=self._pick(NUMBERS))

    def _edit_shape_and_dtype(self, group, name, node):
        if node.children is not None:
            node.attrs["shape"] = self._numbers(node.attrs.get("shape"))
            return
        dtype = self._pick([node.dtype, "string", self._pick(list(_core.DTYPES))])
        shape = tuple(map(abs, self._pick([node.shape, self._numbers(node.shape)])))
        shape = (0, *shape) if math.prod(shape) > 10_000 else shape
        size = math.prod(shape) * (2 if dtype == "string" else _core.DTYPES[dtype][0])
        data = (bytes(node.data or b"a") * size)[:size] if node.nbytes < 100 else bytes(size)
        node.dtype, node.shape, node.nbytes = dtype, shape, size
        node.data = self._pick([bytes, memoryview])(data)

    def _edit_bytes(self, group, name, node):
        if node.nbytes:
            data = bytearray(node.data)
            at = self._random.randrange(0, len(data), self._pick([1, 8]))
            word = self._pick(NUMBERS).to_bytes(8, "little", signed=True)[: len(data) - at]
            data[at : at + len(word)] = word
            node.data = type(node.data)(bytes(data))

    def _edit_value(self, group, name, node):
        group.children[name] = forging.value(self._pick(self._values))

    def _edit_out_link(self, group, name, node):
        del group.children[name]

    def _edit_name(self, group, name, node):
        group.children[self._pick(self._names)] = group.children.pop(name)

    def _edit_in_link(self, group, name, node):
        name = self._pick(self._pick([self._names, self._reserved, NAMES]))
        group.children[name] = forging.copied(self._pick(self._donors))

    def _edit_graft(self, group, name, node):
        group.children[name] = forging.copied(self._pick(self._donors))

    def _edit_tie(self, group, name, node):
        above, other, _ = self._pick(self._places)
        node = above.children[other]
        below = [] if node.children is None else places(node)
        if node is not group and all(each.children[n] is not group for each, n, _ in below):
            group.children[name] = node

    def _edit_reference(self, group, name, node):
        group.children[name] = forging.reference(self._pick([*self._places, [""]])[-1])

    def _edit_record(self, group, name, node):
        records = Node({}, dict((group.get(".tensors") or Node({})).children or {}))
        made = forging.group("tensor_object", {self._pick(self._names): node}, parameter=1)
        records.children[name] = self._pick([made, forging.copied(self._pick(self._donors))])
        group.children[".tensors"] = records

    def _edit_callable(self, group, name, node):
        made = forging.function(self._callable_name())
        if self._pick([False, True]):
            made = forging.partial(made, self._pick([node, self._pick(NUMBERS)]))
        if self._pick([False, True]):
            made = forging.group("defaultdict", {".factory": made})
        group.children[self._pick([name, name, self._pick(NAMES)])] = made

    def _edit_doubling(self, group, name, node):
        path = next(path for each, n, path in self._places if each is group and n == name)
        kind = self._pick(["tuple", "list", "dict", "module", "namespace"])
        levels = forging.doubled(kind, f"{path.removesuffix(name)}.levels", 40, node)
        group.children.update({".levels": levels, name: levels.children["40"]})

    def _edit_endless(self, group, name, node):
        group.children[name] = forging.group("range", {"start": 0, "stop": 10**12, "step": 1})
