"""Restoring a module. Bytes go straight into its tensors, except where its load code sees them."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...._engine.findings import (
    Advice,
    Kept,
    Matched,
    Mismatch,
    Missing,
    Restored,
    Skipped,
    Unexpected,
    describe,
    mismatch,
)
from ...._engine.fitting import can_take, rejection
from ...._engine.kind import Kind, Role
from ...._engine.leaf import CPU
from ...._engine.placement import Want
from ...._engine.plan import Fill, Load, LoadPhase
from ...._engine.planner import Planner
from ...._engine.registry import is_unit
from ...._engine.site import Site
from ...._engine.slot import Slot
from ...._engine.walk import arrays_in
from ...._errors import UnsupportedError
from ...._file import names, paths
from ...._file.descriptions import describe_node
from ...._file.entry import Entry
from ...._file.node import INFO, OBJECT, WHOLE_MODULE
from ... import accelerate, transformers
from ...python import policy
from ...python.class_code import Attribute
from ...python.comparison import Originals
from ...state_dicts import Models, as_dict
from .. import dtensors, dtypes, filling, torch_private
from ..identity import PLAIN_CLASSES
from ..tensors import TENSOR
from . import attributes, order, rehearsal, replication, structure
from .load_code import EXTRA_STATE, LoadCode, RunLoadCode
from .rehearsal import Outcome, Placeholder
from .saved_keys import SavedKeys

_THROUGH_TORCH = (
    "a pickled module lacks what its state_dict() adds, so if you trust the file, pass "
    "torch.load(f, weights_only=False) to portackpt.save"
)


def match(planner: Planner, kind: Kind, site: Site) -> None:
    entry, path = site.entry, site.path
    mounts = {mount.prefix: mount for mount in structure.mounts(site.obj)}
    for mount in mounts.values():
        torch_private.show_shards(mount.module)
    tensors = {
        prefix + name: tensor
        for prefix, mount in mounts.items()
        for name, tensor in structure.state_tensors(mount.module).items()
    }
    models = planner.shared(Models)
    for key, tensor in tensors.items():
        if type(tensor) not in PLAIN_CLASSES and not dtensors.share_of(
            tensor, structure.path_of_key(path, key)
        ):
            planner.request.trust.allow_all(tensor)
            models.subclass_members.add(id(tensor))
        planner.pair(tensor, below := structure.path_of_key(path, key), None)
        if entry is None:
            planner.report(Missing(below, site.above, tensor))
    models.paths.add(paths.canonical(path))
    models.saved_paths.add(paths.canonical(entry.path if entry else path))
    if entry is not None and is_unit(entry):
        planner.report(mismatch(site, describe_node(entry.node), "a module"))
    elif entry is not None:
        _ModuleMatch(planner, kind, site, entry, mounts, tensors).run()


class _ModuleMatch:
    def __init__(
        self,
        planner: Planner,
        kind: Kind,
        site: Site,
        entry: Entry,
        mounts: dict[str, structure.Mount],
        tensors: dict[str, Any],
    ) -> None:
        self._planner, self._kind, self._site = planner, kind, site
        self._mounts, self._tensors = mounts, tensors
        self._code = LoadCode(site.obj, mounts)
        self._expected: dict[str, Any] = tensors  # the target's state dict
        if self._code.exists:
            self._expected = {
                prefix + name: value
                for prefix, (_, entries, _) in structure.state_by_mount(site.obj).items()
                for name, value in entries.items()
            }
        self._keys = SavedKeys(entry, site.obj, self._expected)
        self._is_state_dict = self._keys.groups[""].type != "module"
        if self._is_state_dict:
            self._follow_transformers()
        self._saved = self._keys.leaves
        self._aliases: dict[str, torch.Tensor] = {}  # filled already when the load code runs

    def _path_of(self, key: str) -> str:
        return structure.path_of_key(self._site.path, key)

    def _follow_transformers(self) -> None:
        """Its models get from a state dict what `from_pretrained` would give them."""
        keys, modules = self._keys, {prefix: each.module for prefix, each in self._mounts.items()}
        models = transformers.outermost_models(modules)
        for prefix, model in models.items():
            from ...hub import restoring

            path, saved = self._path_of(prefix[:-1]), keys.leaves
            keys.leaves, self._expected = restoring.adapt(
                self._planner, model, path, prefix, saved, self._expected
            )
        keys.match_base_model(self._site.obj)

    def run(self) -> None:
        self._planner.report(*map(Matched, self._keys.references))
        self._match_attributes()
        self._refuse_unloadable()
        if self._is_state_dict:
            self._pass_by_obsolete_keys()
        outcome = self._compare()
        metadata = self._metadata() if self._code.exists else {}
        is_unfit = outcome.missing or outcome.unexpected or outcome.misfits
        # In a rehearsal, a meta tensor would pass for one with values.
        if (
            self._code.exists
            and is_unfit
            and not any(e.stored.is_meta for e in self._saved.values())
        ):
            state = {key: self._placeholder(key, entry) for key, entry in self._saved.items()}
            versions = {prefix[:-1]: dict(each) for prefix, each in metadata.items()}
            outcome = rehearsal.rehearse(self._site.obj, state, versions) or outcome
        if lost := self._not_pickled():  # load code may do without them, and say nothing
            outcome.missing = list(dict.fromkeys([*outcome.missing, *lost]))
            self._planner.report(Advice(_THROUGH_TORCH))
        self._note_other_names()
        handed = self._adopt(outcome)
        if self._code.exists:
            self._hand_over(handed, metadata, outcome)
        order.check_later(self._planner, self._tensors, self._saved)

    def _match_attributes(self) -> None:
        planner, other_mode = self._planner, self._planner.shared(policy.Notes).in_other_mode
        held_as: dict[str, Any] = {"": self._site.held_as}
        first = next(iter(self._tensors.values()), self._site.beside)
        as_state: dict[str, dict[str, Entry]] = {prefix: {} for prefix in self._mounts}
        for key in [key for key in self._saved if key not in self._tensors]:
            prefix, name = structure.split_key(key, self._mounts)
            own = vars(self._mounts[prefix].module).get(name)
            is_its_value = self._code.attribute_for(key, self._expected.get(key, own))
            if is_its_value and any(arrays_in(own)) and not self._code.watches(key):
                as_state[prefix][names.escape(name)] = saved = self._saved.pop(key)
                saved.is_attribute = True
                self._expected.pop(key, None)
        for prefix, (module, *_) in self._mounts.items():
            path, entry = self._path_of(prefix[:-1]), self._keys.groups.get(prefix)
            if accelerate.is_offloaded(module):
                raise UnsupportedError(
                    f"{paths.shown(path)} is offloaded, so the offloading hook would go on using "
                    "the old weights",
                    "restore the model first, and offload it afterwards",
                )
            above, name = structure.split_key(prefix[:-1], self._mounts)
            parent = self._mounts[above].module
            held_as.setdefault(prefix, Attribute(parent, name, held_as[above]))
            if not planner.pair(module, path, entry):
                continue
            wrapped = torch_private.submodules(parent)[name] if prefix else self._site.wrapped
            if entry and wrapped is not module:
                replication.match(planner, wrapped, path, entry)
            # A model in another mode is one difference, not one for each layer.
            if entry and entry.node and (mode := entry.node.at(f"{OBJECT}/training")):
                other_mode.update(
                    [id(module)] if mode.data != bytes([bool(module.training)]) else ()
                )
            is_repeat = prefix and id(parent) in other_mode and not planner.request.takes_attributes
            beside = next(iter(structure.state_tensors(module).values()), first)
            site = Site(module, path, None, entry, self._keys.nearest(prefix), beside=beside)
            site = site._replace(held_as=held_as[prefix])
            attributes.match(planner, self._kind, site, as_state[prefix], mode=not is_repeat)

    def _pass_by_obsolete_keys(self) -> None:
        for key in [key for key in self._saved if key not in self._expected]:
            if transformers.is_obsolete(self._site.obj, key):
                self._planner.report(Skipped(self._saved.pop(key)))

    def _refuse_unloadable(self) -> None:
        others = {key: value for key, value in self._expected.items() if key not in self._tensors}
        for key in self._code.unloadable(others) if others else ():
            del self._expected[key]
            if entry := self._saved.pop(key, None):
                saved, own = describe_node(entry.node), "only made by state_dict()"
                self._planner.report(
                    Mismatch(self._path_of(key), saved, own, LoadCode.REMEDY, entry)
                )

    def _was_pickled_whole(self, prefix: str) -> bool:
        entry = self._keys.groups.get(prefix)
        return bool(entry and entry.metadata and WHOLE_MODULE in entry.metadata.attrs)

    def _not_pickled(self) -> list[str]:
        """The keys that `state_dict()` adds to a module of which the file has only the tensors."""
        keys = [
            key
            for key in self._expected
            if not (key in self._tensors or key in self._saved)
            and self._was_pickled_whole(structure.split_key(key, self._mounts)[0])
        ]
        originals = Originals(list(self._tensors.values()) if keys else None)
        tensors = (key for key in keys if isinstance(self._expected[key], torch.Tensor))
        aliases = {key for key in tensors if originals.of(self._expected[key]) is not None}
        return [key for key in keys if key not in aliases]

    def _note_other_names(self) -> None:
        """`state_dict()` may show a tensor under a key of its own; optimizer state follows that."""
        keys = [key for key in self._expected if key not in self._tensors and key in self._saved]
        originals = Originals(list(self._tensors.values()) if keys else None)
        for key in keys:
            for below, alias in arrays_in(self._expected[key]):
                entry = self._saved[key].find(below)
                if entry is None or (tensor := originals.of(alias)) is None:
                    continue
                path = paths.join(self._path_of(key), below).rstrip("/")
                if entry.node and TENSOR.fits(entry.node, tensor):
                    self._planner.pair(tensor, path, entry)
                elif below:
                    self._planner.report(rejection(TENSOR, Site(tensor, path, None, entry, entry)))

    def _is_left_out(self, key: str) -> bool:
        """Whether `state_dict()` drops this tensor, such as a frozen backbone's, and adds none."""
        return key in self._tensors and key not in self._expected and self._only_drops

    @functools.cached_property
    def _only_drops(self) -> bool:
        return all(key in self._tensors or key.endswith(EXTRA_STATE) for key in self._expected)

    def _compare(self) -> Outcome:
        """What happens if no hook changes anything."""
        outcome = Outcome(
            missing=[key for key in self._expected if key not in self._saved],
            unexpected=[key for key in self._saved if key not in self._expected],
        )
        for key, value in self._expected.items():
            entry = self._saved.get(key)
            if entry is None or not isinstance(value, torch.Tensor) or key.endswith(EXTRA_STATE):
                continue
            if not (entry.node and TENSOR.fits(entry.node, value)):
                outcome.misfits[key] = key, None
            elif key in self._tensors:
                outcome.arrives[key] = key
        return outcome

    def _metadata(self) -> dict[str, dict[str, Any]]:
        """What each load hook gets as `local_metadata`, by prefix."""
        metadata = {}
        for prefix, entry in self._keys.groups.items():
            node = entry.node if entry.type == "module" else None
            found = {"version": node.attrs["version"]} if node and "version" in node.attrs else {}
            if more := node.get(INFO) if node else entry.metadata:
                found.update(
                    as_dict(self._planner.read(Entry(entry.file, more, entry.path)), entry.path)
                )
            metadata[prefix] = found
        if whole := [prefix for prefix in self._mounts if self._was_pickled_whole(prefix)]:
            # A pickle has no versions. Load code may bring a module that lacks a tensor up to date.
            lacking = (key for key in self._tensors if key not in self._saved)
            older = {structure.split_key(key, self._mounts)[0] for key in lacking}
            own = structure.state_by_mount(self._site.obj)
            metadata.update({prefix: {} if prefix in older else own[prefix][2] for prefix in whole})
        return metadata

    def _wants_tensor(self, key: str) -> bool:
        """Whether load code should get a tensor under this key, though the file has NumPy's."""
        is_other = key in self._expected and not isinstance(self._expected[key], torch.Tensor)
        return not (is_other or key.endswith(EXTRA_STATE))

    def _placeholder(self, key: str, entry: Entry) -> Any:
        node = entry.stored
        is_dense = node.is_dense_array if self._wants_tensor(key) else node.is_dense
        saved, family = Entry(entry.file, node, entry.path), TENSOR if is_dense else None
        read = functools.partial(self._planner.read, saved, family)
        if is_dense and node.dtype != "string":
            return Placeholder.make(
                key, node.shape, dtypes.to_torch(node.dtype), lambda: read().detach()
            )
        return None if key.endswith(EXTRA_STATE) and not self._code.watches(key) else read()

    def _adopt(self, outcome: Outcome) -> dict[str, Entry]:
        """Plan for what will happen. Returns the entries whose values the load code gets."""
        planner = self._planner
        for key, (saved, _) in list(outcome.misfits.items()):
            if saved and key in self._tensors and self._can_take(key, self._saved[saved]):
                outcome.arrives[key] = outcome.misfits.pop(key)[0]
        dropped = {self._reject(key, *misfit) for key, misfit in outcome.misfits.items()}
        for key, saved in outcome.arrives.items():
            self._receive(key, saved)
        created = set(filter(self._create_buffer, outcome.unexpected))
        outcome.missing += created  # their module has them by the time that its load code runs
        stray = set(outcome.unexpected) - created
        handed = {}
        for key, entry in self._saved.items():
            if key in self._aliases:
                continue
            if key in dropped or key in created:
                planner.report(Kept(entry))
                continue
            if key not in stray:
                planner.report(Matched(entry))
            if not self._code.exists:
                continue
            if key in self._expected and key not in self._tensors and key not in stray:
                planner.report(Restored(self._path_of(key), entry.path))
            if key not in stray or self._code.watches(key):
                handed[key] = entry
        invented = (key for key in outcome.unexpected if key not in self._saved)
        planner.report(*(Unexpected(self._path_of(key)) for key in invented))
        for key in outcome.missing:
            if not (key in created or self._is_left_out(key)):
                planner.report(
                    Missing(self._path_of(key), self._keys.nearest(key), self._tensors.get(key))
                )
        return handed

    def _can_take(self, key: str, entry: Entry) -> bool:
        """A buffer that its module's methods extend, such as a queue, takes the saved length."""
        prefix, name = structure.split_key(key, self._mounts)
        planner, tensor = self._planner, self._tensors[key]
        held_as = Attribute(self._mounts[prefix].module, name)
        return can_take(planner, TENSOR, entry.node, tensor) or (
            held_as.is_updated and can_take(planner, TENSOR, entry.node, tensor, held_as)
        )

    def _create_buffer(self, key: str) -> bool:
        """One that is registered as None, to be set on first use."""
        prefix, name = structure.split_key(key, self._mounts)
        module, entry = self._mounts[prefix].module, self._saved.get(key)
        buffers = dict(torch_private.buffers(module).items())
        if not (entry and entry.node and entry.node.is_tensor and buffers.get(name, ...) is None):
            return False
        path, beside = self._path_of(key), next(iter(self._tensors.values()), None)
        site = Site(None, path, Slot(self._kind, name, module), entry, entry, False)
        want = Want(beside=beside, path=path, is_fallback=True)
        self._planner.replace(site, None, dict.fromkeys(paths.datasets(entry.node), want))
        return True

    def _reject(self, key: str, saved: str | None, value: Any) -> str:
        """Returns the file's key, which the hooks are then not given."""
        own, path = self._expected.get(key, self._tensors.get(key)), self._path_of(key)
        if (tensor := self._tensors.get(key)) is not None and saved:
            entry = self._saved[saved]
            self._planner.report(rejection(TENSOR, Site(tensor, path, None, entry, entry)))
        else:
            found = describe_node(self._saved[saved].node) if saved else describe(value)
            self._planner.report(Mismatch(path, found, describe(own), array=tensor))
        return saved or key

    def _receive(self, key: str, saved: str | None) -> None:
        """`saved` is the file's key if its value arrives as it is."""
        planner, tensor, path = self._planner, self._tensors.get(key), self._path_of(key)
        entry = self._saved.get(saved or key)
        if tensor is None:
            return  # a hook registers it
        if entry is not None or self._saved:
            planner.report(Restored(path, entry.path if entry else path))
        is_like = entry is not None and TENSOR.is_like(entry, tensor)
        if entry is None or saved is None or not (is_like or self._can_take(key, entry)):
            planner.pair(tensor, path, entry or Entry(planner.request.file, None, path))
            return
        is_read = not self._code.watches(saved)
        planner.add(Fill(path, entry, TENSOR, tensor, is_read, is_like))
        if is_read:
            self._aliases[saved] = tensor
        if entry.record is not None:
            TENSOR.match_record(planner, Site(tensor, path, None, entry, entry))

    def _hand_over(
        self, handed: dict[str, Entry], metadata: dict[str, Any], outcome: Outcome
    ) -> None:
        planner = self._planner
        foreseen = {*outcome.missing, *outcome.misfits, *filter(self._is_left_out, self._tensors)}
        own_keys = {key for key in handed if key in self._expected and key not in self._tensors}
        (root, path, *_), keys, strict = self._site, list(self._saved), planner.request.strict
        action = RunLoadCode(
            root, path, self._code, metadata, keys, self._aliases, foreseen, own_keys, strict
        )
        values, wants, beside = {}, {}, next(root.parameters(), None)
        outcome_keys = {saved: key for key, saved in outcome.arrives.items()}
        for key, entry in handed.items():
            node = entry.stored
            values[key] = Entry(
                entry.file, node, entry.path, None if node.is_tensor else entry.record
            )
            if not key.endswith(EXTRA_STATE):
                wants.update(filling.on_the_cpu(node, TENSOR))
                own = self._expected.get(outcome_keys.get(key, key))
                if node.is_dense_array and self._wants_tensor(key):
                    wants[node] = Want(CPU, TENSOR)
                if node.is_dense_array and isinstance(own, torch.Tensor):
                    share = TENSOR.share_like(own, node.shape, self._path_of(key))
                    like = Want(None, TENSOR, share=share, beside=own, path=self._path_of(key))
                    wants[node] = like if share else wants[node]._replace(beside=own)
            elif beside is not None and not beside.is_meta:
                want = Want(beside=beside, path=self._path_of(key))
                wants.update((each, want) for each in paths.datasets(node) if each.device != CPU)
        planner.add(Load(path, LoadPhase.MODULES, action, values, wants, Role.FREE))
