"""Gives a model's matcher the state dict that `from_pretrained` would make of a file's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._engine.findings import Kept, Refusal, Skipped
from ..._engine.planner import Planner
from ..._file.derived.arrays import Array, Stored
from ..._file.entry import Entry
from ..._file.file import File
from ..._printable import listed
from ..torch.modules import structure
from ..transformers import is_obsolete, is_published
from . import constants
from .architecture import architecture_of
from .conversions import Conversions, Converted


def adapt(
    planner: Planner,
    model: Any,
    path: str,
    prefix: str,
    saved: dict[str, Entry],
    expected: dict[str, Any],
) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The file's keys and the target's, changed where they start with the model's `prefix`."""

    def within(keys: dict[str, Any]) -> dict[str, Any]:
        return {key[len(prefix) :]: each for key, each in keys.items() if key.startswith(prefix)}

    if not (own := within(saved)):
        return saved, expected
    converted = _converted(planner, model, path, own, within(expected))
    computed = {prefix + key for key in constants.plan(planner, model, path, converted)}
    if converted is not own:
        saved = {key: entry for key, entry in saved.items() if not key.startswith(prefix)}
        saved |= {prefix + key: entry for key, entry in converted.items()}
    return saved, {key: each for key, each in expected.items() if key not in computed}


def _conversions(
    file: File, model: Any, saved: dict[str, Entry], expected: Mapping[str, Any]
) -> list[Converted]:
    """Some conversions keep a name and change the values. So the table applies only to a model's
    folder, and to a state dict from which it makes something that the model would otherwise lack.
    """
    base, arrays = f"{model.base_model_prefix}.", {k: _array_of(e) for k, e in saved.items()}
    shapes = {key: tuple(getattr(value, "shape", ())) for key, value in expected.items()}
    forms = {form: key for key in saved for form in (base + key, key.removeprefix(base))}
    forms |= {key: key for key in saved}
    lacking = shapes.keys() - forms.keys() if saved.keys() - shapes.keys() else set()
    misfits = {
        key
        for key in shapes.keys() & forms.keys()
        if (array := arrays[forms[key]]) and array.shape != shapes[key]
    }
    if not (is_published(file) or lacking or misfits):
        return []
    found = list(Conversions(architecture_of(model), model.config, shapes).from_hub(arrays))
    helps = any(
        key in lacking or (key in misfits and array and array.shape == shapes[key])
        for each in found
        for key, array in each.targets.items()
    )
    return found if helps or is_published(file) else []


def _converted(
    planner: Planner, model: Any, path: str, saved: dict[str, Entry], expected: Mapping[str, Any]
) -> dict[str, Entry]:
    file = planner.request.file
    if not (found := _conversions(file, model, saved, expected)):
        return saved
    result, unexpected = dict[str, Entry](), dict[str, Entry]()
    for sources, targets, problem in found:
        entries, first = [saved[key] for key in sources], next(iter(targets))
        if expected.keys().isdisjoint(targets):
            if is_obsolete(model, first):
                planner.report(*map(Skipped, entries))
            else:
                unexpected.update(zip(sources, entries, strict=True))
            continue
        if twice := next((key for key in targets if key in result), None):
            problem = f"the file also has that weight as {result[twice].path}"
        elif extra := next((key for key in targets if key not in expected), None):
            problem = f"the model has no {extra}"
        if problem:
            named = listed([entry.path for entry in entries], 2)
            problem = f"{named} cannot become {structure.path_of_key(path, first)}: {problem}"
            remedy = "check the file, or pass strict=False to skip it"
            planner.report(Refusal(problem, remedy, only_if_strict=True))
        for key, array in () if problem else targets.items():
            if not planner.request.excludes(structure.path_of_key(path, key)):
                made = array and Entry(file, file.derive(array), entries[0].path)
                result[key] = made or entries[0]
        if result.get(first) is not entries[0]:
            planner.report(*map(Kept, entries))
    # The hub has no order of parameters for other state to go by.
    return {key: result[key] for key in expected if key in result} | unexpected


def _array_of(entry: Entry) -> Array | None:
    node = entry.referent().node
    return Stored(node) if node and node.is_dense and node.dtype != "string" else None
