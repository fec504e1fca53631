"""Functions and classes, which are stored by name, and the callables that are made of them."""

from __future__ import annotations

import functools
import types
from typing import Any

from ..._engine import refusals, trust
from ..._engine.capabilities import HasPlainForm, Refers
from ..._engine.decode import Decoder, Decodes
from ..._engine.encode import Encoder, Encodes
from ..._engine.findings import Kept, Refusal, Restored
from ..._engine.kind import Atom, Indivisible, Kind, Parts, Role, Unstorable, Value
from ..._engine.planner import Matches, Planner
from ..._engine.site import Site
from ..._engine.survey import Survey, Surveys
from ..._errors import UnsupportedError
from ..._file import atoms, paths
from ..._file.entry import Entry
from ..._file.node import Node
from ..rng import RNG
from . import context, validation

CLASSES = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Callable(Atom, Encodes, Decodes, Matches):
    name = "callable"

    def encode(self, encoder: Encoder, obj: Any, path: str) -> Node:
        if obj is RNG and not encoder.is_hidden:
            raise UnsupportedError(
                f"{paths.shown(path)} is the class RNG, not an instance of it", "write RNG()"
            )
        if isinstance(obj, types.ModuleType):
            raise Unstorable(f"a {type(obj).__name__}", "store its name instead")
        if not hasattr(obj, "__qualname__"):
            raise Unstorable(
                f"a {type(obj).__name__}, which has no name that it could be imported by"
            )
        name = trust.full_name(obj) if isinstance(obj, type) else trust.function_name(obj)
        return atoms.text(self.name, name)

    def decode(self, decoder: Decoder, entry: Entry) -> Any:
        name = decoder.text(entry)
        found = decoder.options.trust.find(name, as_value=True)
        return name if found is None else found

    def match(self, planner: Planner, site: Site) -> None:
        if site.obj is RNG:
            problem = f"{paths.shown(site.path)} is the class RNG, not an instance of it"
            planner.report(Refusal(problem, "write RNG()", site.entry))
        elif site.entry and site.entry.node and context.is_saved(site.entry, site.obj):
            planner.report(Kept(site.entry))  # the target's own needs no trust
            if site.entry.type != "unsupported":  # all lambdas leave the same marker
                planner.report(Restored(site.path, site.entry.path))
        else:
            planner.replace(site)


class Call(Value, Surveys, HasPlainForm):
    """What a pickle would have called something for."""

    name = "call"
    names_class = False

    def plain_form(self, parts: Parts) -> Any:
        return dict(parts.items)

    def survey(self, survey: Survey, node: Node, path: str) -> Role:
        if survey.rebuild:
            function = node.get("function")
            name = "code"
            if function is not None and function.children is None:
                name = survey.file.text(function, path)
            why = (
                f"making it would call {name[:200]}, and portackpt never calls a function that a "
                "pickle names"
            )
            raise refusals.cannot_load(
                path, why, "pass rebuild=False to `load` to get it as plain data"
            )
        return Role.FREE


class _Bound(Indivisible, HasPlainForm):
    """A function with what it is bound to. Only parts of the latter may be left out."""

    mutable = False

    def get(self, obj: Any, key: Any) -> Any:
        return self.split(obj).items[key]

    def may_lack(self, obj: Any, below: str) -> bool:
        return "/" in below


class Partial(_Bound):
    name = "partial"
    base = functools.partial
    item_types = types.MappingProxyType({"args": tuple, "keywords": dict})

    def split(self, obj: Any) -> Parts:
        # What functools.wraps copies only describes the function.
        attributes = {k: v for k, v in vars(obj).items() if not k.startswith("__")}
        items = {"function": obj.func, "args": obj.args, "keywords": obj.keywords}
        return Parts(items, {"attributes": attributes} if attributes else {})

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        made = functools.partial(
            parts.items["function"], *parts.items["args"], **parts.items["keywords"]
        )
        vars(made).update(parts.extras.get("attributes", {}))
        return made

    def validate(self, cls: Any, parts: Parts) -> None:
        validation.check_attributes(cls, parts.extras.get("attributes", {}))

    def plain_form(self, parts: Parts) -> Any:
        is_data = isinstance(parts.items.get("function"), (str, dict, type(None)))
        return parts.items if is_data else None


class Method(_Bound, Encodes, Refers):
    name = "method"
    base = types.MethodType

    def split(self, obj: Any) -> Parts:
        return Parts({"function": obj.__func__, "owner": obj.__self__}, {})

    def encode(self, encoder: Encoder, obj: Any, path: str) -> None:
        """A hook must not bring the training loop that it is bound to into the file."""
        owner = obj.__self__
        is_harmless = isinstance(owner, type) or trust.DEFAULT.name_of(type(owner))
        if encoder.is_hidden and not (is_harmless or encoder.known(owner)):
            name = getattr(obj, "__qualname__", "")
            raise Unstorable(f"the method {name} of an object that is not in the tree")

    def build(self, cls: Any, blank: Any, parts: Parts) -> Any:
        return types.MethodType(parts.items["function"], parts.items["owner"])

    def plain_form(self, parts: Parts) -> Any:
        function = parts.items.get("function")
        return function if isinstance(function, (str, dict)) else None


CALLABLE = Callable()
KINDS: list[Kind] = [CALLABLE, Call(), Partial(), Method()]
