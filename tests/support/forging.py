"""Files that `save` would never write, with valid checksums."""

import io

import portackpt
from portackpt._file import atoms
from portackpt._file.native import open_sealed
from portackpt._file.node import Node
from portackpt._file.writer import write_tree


def nodes_of(tree, **options):
    """The root of what `save` makes of `tree`, ready to be edited and written."""
    stream = io.BytesIO()
    portackpt.save(tree, stream, **options)
    stream.seek(0)
    with open_sealed(stream) as file:
        for node in file.nodes:
            if node.children is None and node.data is None:
                node.data = memoryview(file.raw(node))
        root = copied(file.root)
    for name in ("format", "format_version", "portackpt_version"):  # the writer adds them
        del root.attrs[name]
    return root


def copied(root):
    """Shared nodes stay shared."""
    copies = {}

    def visit(node):
        if node not in copies:
            below = node.children and {name: visit(each) for name, each in node.children.items()}
            below = None if below is None else dict(below)
            described = node.dtype, node.shape, node.nbytes, node.data
            copies[node] = Node(dict(node.attrs), below, *described)
        return copies[node]

    return visit(root)


def write(root, file):
    write_tree(copied(root), file, False, None)


def value(obj):
    """The node of one object. It must hold no reference, as those start at the root."""
    if isinstance(obj, Node):
        return obj
    if type(obj) in atoms.ENCODERS:
        return atoms.ENCODERS[type(obj)](obj)
    return nodes_of({"value": obj}).children["value"]


def group(kind, children=(), cls=None, **attrs):
    """`children` is a dict, or a list for a sequence. Whatever is no node yet becomes one."""
    named = children.items() if isinstance(children, dict) else enumerate(children)
    nodes = {str(name): value(each) for name, each in named}
    return Node({"type": kind, **({"class": cls} if cls else {}), **attrs}, nodes)


def function(name):
    return atoms.text("callable", name)


def reference(path):
    return atoms.text("reference", path)


def doubled(kind, home, levels=60, first=1):
    """A list for the path `home`. Each item holds the one before twice, so the last is enormous."""
    items = [value(first)]
    for level in range(levels):
        items.append(group(kind, {str(n): reference(f"{home}/{level}") for n in range(2)}))
    return group("list", items)


def partial(called, *args, **keywords):
    parts = {"args": group("tuple", args), "keywords": group("dict", keywords)}
    return group("partial", {"function": called, **parts})
