"""Edits folders of torch.distributed.checkpoint: `.metadata`, its fields, and the items."""

import pickle
import random
import shutil

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from support.sharding import grid, save_stock

from . import formats

_FIELDS = [
    *(0, 1, -1, 3, 2**40, None, "", "__0_0.distcp", "../x", "model", [], torch.int8, torch.qint8),
    *((), (0,), (1,), (0, 1), (2, 1), (2**31, 2), ("model",), ("model", 0), ("pair", "a")),
]


def _samples(folder):
    """The files of each, by name."""
    run = formats.target()
    cuts = {"model.0.weight": grid([0, 1, 2], [0, 1, 2]), "model.0.bias": grid([0, 1, 2, 2])}
    ways = [{"single_file_per_rank": False}, {}]
    if hasattr(filesystem, "SerializationFormat"):
        ways.append({**ways[0], "serialization_format": filesystem.SerializationFormat.SAFETENSORS})
    for number, options in enumerate(ways):
        flat = StateDictOptions(flatten_optimizer_state_dict=number == 1)
        model, optimizer = get_state_dict(run["model"], run["optimizer"], options=flat)
        state = {"model": model, "optimizer": optimizer, "pair": (torch.ones(2, 3).t(), [1])}
        save_stock(state, folder, cuts, **options)
        yield {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
        shutil.rmtree(folder)


def _edit_field(metadata, draw):
    entries = list(metadata.state_dict_metadata.values())
    objects = [*entries, *metadata.storage_data.values(), metadata]
    objects += [each for entry in entries for each in getattr(entry, "chunks", ())]
    objects += [entry.properties for entry in entries if hasattr(entry, "properties")]
    table = draw.choice([metadata.planner_data, *3 * [vars(draw.choice(objects))]])
    if names := [name for name in table if name != "memory_format"]:
        table[draw.choice(names)] = draw.choice(_FIELDS)


def edited(files, draw):
    files, choice = dict(files), draw.random()
    metadata = pickle.loads(files[".metadata"])
    if choice < 0.3:
        _edit_field(metadata, draw)
    elif choice < 0.6:  # an item keeps a length that fits, so that the edit reaches its parser
        place = draw.choice(list(metadata.storage_data.values()))
        raw, start = files[place.relative_path], place.offset
        item = raw[start : start + place.length] if raw[start:].startswith(b"PK") else raw[start:]
        new = formats.edited(item, draw)
        files[place.relative_path] = raw[:start] + new + raw[start + len(item) :]
        place.length = len(new) if item.startswith(b"PK") else place.length
    raw = pickle.dumps(metadata, 5)
    return {**files, ".metadata": raw if choice < 0.6 else formats.edited(raw, draw)}


class FolderCampaign(formats.FormatCampaign):
    def prepare(self, packages):
        self._file = self._watch.folder = self._file.with_name("case")
        self._corpus = list(_samples(self._file))
        for files in self._corpus:
            self._exercise(files, random.Random(0))

    def _write(self, files):
        shutil.rmtree(self._file, ignore_errors=True)
        self._file.mkdir()
        for name, raw in files.items():
            (self._file / name).write_bytes(raw)

    def run_case(self, number):
        draw = random.Random(number)
        files = edited(draw.choice(self._corpus), draw)
        self._counts[1] += 1
        try:
            self._counts[2] += self._exercise(files, draw)
        except FileNotFoundError as error:  # it is how a data file's name is refused
            if "in a file that is not there" not in str(error):
                raise
