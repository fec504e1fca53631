"""Random histories of one folder, against a model of what must still load and what is resumed.

    PYTHONPATH=tests python -m support.folder_model --minutes 20

It judges by the public API alone, so it runs on any release. Each history has a process of its
own, and `--first SEED --histories 1 --verbose` shows one again.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import portackpt
from portackpt._storage import folders
from support import disk_store, faults  # noqa: F401

try:
    from portackpt._storage.origins import _seen as PROCESS_MEMORY
except ImportError:
    PROCESS_MEMORY = {}

NAMES = ("last.h5", "best.h5", "no extension")
FOLDER_CODE = ("_storage", "_tools/manager", "_api", "_file/writer", "_file/incremental")
ACTIONS_IN_A_HISTORY, SECONDS_TO_HANG = 30, 120


class Fault(AssertionError):
    pass


def require(condition, fault):
    if not condition:
        raise Fault(fault)


@dataclasses.dataclass
class Value:
    """What one save wrote. Those of a family have most of their data in common."""

    serial: int
    family: int
    metric: float | None = None
    may_be_lost: bool = False
    attempt: int = 0  # how often steps had been set aside before

    def tree(self):
        return {"frozen": np.full(1000, self.family), "own": np.full(600, self.serial)}

    def is_in(self, tree):
        return tree is not None and all(np.array_equal(tree[k], v) for k, v in self.tree().items())


@contextlib.contextmanager
def as_another_process():
    """What is read in the block says nothing about where the run's state is from."""
    before = {folder: list(entries) for folder, entries in PROCESS_MEMORY.items()}
    try:
        yield
    finally:
        PROCESS_MEMORY.clear()
        PROCESS_MEMORY.update(before)


@as_another_process()
def loaded(location):
    try:
        return portackpt.load(location)
    except (portackpt.CorruptError, portackpt.FormatError, FileNotFoundError):
        return None


class History:
    def __init__(self, top, seed, log):
        self.chance, self.log = random.Random(seed), log
        self.folder, self.elsewhere = top / "run", top / "store.h5"
        self.folder.mkdir()
        self.url = self.chance.choice(["", "", "diskstore://"]) + str(self.folder)
        if self.chance.random() < 0.3:  # any folder is then a large one
            folders.FEW_ON_A_DISK = folders.FEW_ON_A_URL = 0
        self.steps, self.files, self.set_aside = {}, {}, []  # the model
        self.values, self.family, self.spoilt_families = [], 0, set()
        self.manager, self.attempt = None, 0
        self.new_run()

    def at(self, name):
        return f"{self.url}/{name}"

    def new_value(self):
        self.family += self.chance.random() < 0.15
        value = Value(len(self.values), self.family, self.chance.random())
        value.may_be_lost = self.family in self.spoilt_families
        self.values.append(value)
        return value

    def own_files(self):
        """By name, those that a user would take for a step or a file of their own."""
        found = {f"step-{step:09}.h5": (self.steps, step) for step in self.steps}
        if self.steps and any(self.folder.glob("incoming-*")):
            del found[max(found)]
        return found | {name: (self.files, name) for name in self.files}

    def a_sound_file(self):
        names = [n for n, (of, key) in self.own_files().items() if not of[key].may_be_lost]
        return self.chance.choice(names) if names else None

    # What a user does.

    def new_run(self):
        if self.manager:
            self.manager.__exit__(None, None, None)
        pick = self.chance.choice
        self.rules = {"keep_last": pick([None, 1, 2, 3]), "keep_best": pick([None, 1])}
        options = {"incremental": pick([True, True, False]), "background": pick([True, False])}
        self.manager = portackpt.CheckpointManager(self.url, **self.rules, **options)
        self.position, self.own_step = 0, None
        self.state, self.is_fresh, self.restored = Value(-1, -1).tree(), True, None
        PROCESS_MEMORY.clear()
        self.log(self.url, self.rules, options)

    def resume(self):
        self.new_run()
        with contextlib.suppress(portackpt.CorruptError):
            self.own_step = self.manager.restore_latest(self.state)
            self.position = self.own_step or 0
        if self.own_step is None and self.steps:  # every one is damaged
            self.new_run()
        self.is_fresh = self.own_step is None

    def restore_any_step(self):
        if sound := [step for step, value in self.steps.items() if not value.may_be_lost]:
            self.position = self.chance.choice(sound)
            self.manager.steps()
            portackpt.restore(self.state, self.manager.path(self.position))
            self.is_fresh, self.restored = False, (self.position, None)
            self.own_step = self.own_step if self.own_step == self.position else None

    def bring_back(self):
        """Restores a step that was set aside, and saves it as the warning says."""
        for path in self.chance.sample(found := sorted(self.folder.glob("aside-*")), len(found)):
            tree = loaded(path)
            for old in (v for v in self.set_aside if v.is_in(tree) and not v.may_be_lost):
                number, self.position = map(int, re.findall(r"-([0-9]+)", path.name))
                portackpt.restore(self.state, self.at(path.name))
                self.is_fresh, self.restored, self.own_step = False, (self.position, number), None
                self.values.append(value := dataclasses.replace(old))
                return self.save_step(returning=value)
        return None

    def abandoned_by(self, step):
        """The steps that this save must set aside, and those that it may."""
        first = step
        if self.is_fresh:
            firsts = {0}
        elif self.restored:
            origin, number = self.restored
            past = {
                each
                for each, value in self.steps.items()
                if each > origin or (number and value.attempt >= number)
            }
            first = min([step, *(each for each in past if not self.steps[each].may_be_lost)])
            firsts = past
        else:
            firsts = set()
        if self.is_fresh and not all(value.may_be_lost for value in self.steps.values()):
            first = 0
        must = {each for each in self.steps if each >= first}
        return must, {each for each in self.steps if each >= min([step, *firsts])}

    def save_step(self, how=lambda work: work(), returning=None):
        step = self.position + (0 if returning else self.chance.choice([0, 1, 1, 1, 1, 2]))
        value = returning or self.new_value()
        self.log(step, value)
        for key, array in value.tree().items():
            self.state[key][:] = array

        def work():
            self.manager.save(step, self.state, metric=None if returning else value.metric)
            self.manager.wait()

        try:
            was_stopped = how(work)
        except FileExistsError:  # a refusal must change nothing
            return
        self.manager.wait()
        (reader := portackpt.CheckpointManager(self.url)).steps()
        if was_stopped and not value.is_in(loaded(reader.path(step))):
            return
        must, may = self.abandoned_by(step)
        is_again = may == {step} == {self.own_step}
        same = self.steps.get(step) if is_again or self.restored == (step, None) else returning
        names = " ".join(os.listdir(self.folder))
        self.attempt = max(map(int, re.findall(r"(?:aside|incoming)-([0-9]+)", names)), default=0)
        value.attempt = same.attempt if same else self.attempt
        if not is_again:
            hidden = [int(n) for n in re.findall(r"incoming-[0-9]+-from-([0-9]+)", names)]
            gone = {
                each
                for each in may - must
                if each >= min(hidden, default=step)
                or not os.path.exists(self.folder / f"step-{each:09}.h5")
            }
            self.set_aside += [self.steps.pop(each) for each in must]
            for each in gone:
                del self.steps[each]
        self.is_fresh, self.restored = False, None
        if returning:
            with as_another_process(), portackpt.open(reader.path(step)) as returned:
                metric = returned.metadata["checkpoint_manager"]["metric"]
            require(metric == value.metric, "a step came back without its metric")
        self.steps[step], self.position, self.own_step = value, step, step
        for each in set(self.steps) - self.steps_to_keep():
            if not os.path.exists(self.folder / f"step-{each:09}.h5"):
                del self.steps[each]
        for kept in [] if was_stopped else self.folder.glob("base-*.h5"):
            others = (each.read_bytes() for each in self.folder.iterdir() if each.stat().st_size)
            is_needed = any(kept.stem[5:].encode() in data for data in others)
            is_needed |= any(self.folder.glob(f".portackpt.writing-{kept.stem[5:]}-*"))
            require(is_needed or loaded(kept) is None, "a base stays that nothing needs")

    def steps_to_keep(self):
        if not any(self.rules.values()):
            return set(self.steps)
        ranked = sorted(self.steps, key=lambda step: self.steps[step].metric)
        last = sorted(self.steps)[-(self.rules["keep_last"] or 1) :]
        return {*last, *ranked[: self.rules["keep_best"] or 0]}

    @as_another_process()
    def save_file(self, how=lambda work: work()):
        name, value = self.chance.choice(NAMES), self.new_value()
        source = self.a_sound_file()
        base = self.chance.choice([None, source and self.at(source)] * 3 + [self.elsewhere])
        if base == self.elsewhere:
            base.unlink(missing_ok=True)
            portackpt.save(self.new_value().tree(), base, fsync=False)
            if "://" not in self.url and self.chance.random() < 0.5:
                (base := self.folder / "link.h5").unlink(missing_ok=True)
                base.symlink_to(self.elsewhere)
        save = self.chance.choice([portackpt.save, lambda *a, **k: save_async(*a, **k).result()])
        work = functools.partial(save, value.tree(), self.at(name), base=base, fsync=False)
        if source and name.endswith(".h5") and self.chance.random() < 0.15:
            work = functools.partial(portackpt.convert, self.at(source), self.at(name))
            of, key = self.own_files()[source]
            self.values.append(value := dataclasses.replace(of[key]))
        self.log(name, value, work)

        def unless_refused():
            with contextlib.suppress(ValueError, portackpt.UnsupportedError):
                work()
                return True

        was_done = []
        how(lambda: was_done.append(unless_refused()))
        save_async(0, self.elsewhere.with_name("later.h5"), fsync=False).result()
        (self.folder / "link.h5").unlink(missing_ok=True)
        if any(was_done) or value.is_in(loaded(self.at(name))):
            self.files[name] = value

    def kill(self):
        self.chance.choice([self.resume, self.new_run])()
        self.restore_any_step() if self.chance.random() < 0.5 else None
        self.stop(faults.killed)
        self.resume()

    def ctrl_c(self):
        self.stop(faults.interrupted)

    def stop(self, fault):
        line = self.chance.randrange(self.chance.choice([400, 1500, 3000, 5000]))
        how = functools.partial(fault, number=line, parts=FOLDER_CODE)
        self.chance.choice([self.save_step, self.save_step, self.save_file])(how)

    def rename(self):
        if name := self.a_sound_file():
            of, key = self.own_files()[name]
            self.files[new := f"renamed {self.chance.getrandbits(32)}.h5"] = of.pop(key)
            self.log(name, new)
            os.rename(self.folder / name, self.folder / new)

    def copy(self):
        if name := self.a_sound_file():
            of, key = self.own_files()[name]
            new = f"copy {self.chance.getrandbits(32)}{self.chance.choice(['', '.h5'])}"
            self.log(name, new)
            self.values.append(value := dataclasses.replace(of[key]))
            self.files[new] = value
            shutil.copy(self.folder / name, self.folder / new)

    def damage(self):
        """It may cost the file, and those of its family that then fail to load."""
        if not (name := self.a_sound_file()):
            return
        (of, key), path = self.own_files()[name], self.folder / name
        data, how = path.read_bytes(), self.chance.choice(["flip", "cut", "delete"])
        self.log(name, how)
        path.unlink()
        victim, others = of[key], [p for p in self.folder.iterdir() if p.stat().st_size]
        if how == "flip" and any(other.read_bytes() == data for other in others):
            self.spoilt_families.add(victim.family)  # a reader may take either for the base
        if how == "delete":
            del of[key]
        else:
            path.write_bytes(data[:999] if how == "cut" else data[:99] + b"?" + data[100:])
        trees = {path.name: loaded(path) for path in others}
        for value in (value for value in self.values if value.family == victim.family):
            is_spoilt = value is victim or value.family in self.spoilt_families
            names = [n for n, (of, key) in self.own_files().items() if of[key] is value]
            is_sound = any(value.is_in(trees.get(name)) for name in names)
            value.may_be_lost |= is_spoilt or not is_sound

    # What must hold afterwards.

    @as_another_process()
    def check(self):
        reader = portackpt.CheckpointManager(self.url)
        listed = reader.steps()
        require(set(listed) <= set(self.steps), "a step of an abandoned attempt still counts")
        sound = set()
        for step, value in self.steps.items():
            tree = loaded(reader.path(step))
            require(tree is not None or value.may_be_lost, "a step is lost")
            require(tree is None or value.is_in(tree), "a step holds other values")
            require(step in listed or value.may_be_lost, "a sound step is not listed")
            sound |= {step} if tree else set()
        for name, value in self.files.items():
            tree = loaded(self.at(name))
            require(tree is not None or value.may_be_lost, "a file is lost")
            require(tree is None or value.is_in(tree), "a file holds other values")
        if wanted := [value for value in self.set_aside if not value.may_be_lost]:
            trees = [loaded(path) for path in self.folder.iterdir() if path.stat().st_size]
            require(all(any(map(v.is_in, trees)) for v in wanted), "an abandoned step is lost")
        if (best := reader.best_step()) is not None and best not in sound:
            try:  # only damaged data may go unnoticed
                portackpt.load(reader.path(best), verify=False)
            except portackpt.CorruptError:
                raise Fault("the best step cannot be opened") from None
        try:
            step = reader.restore_latest(target := Value(-1, -1).tree())
        except portackpt.CorruptError:
            require(self.steps and not sound, "nothing is resumed")
        else:
            require(step == max(sound, default=None), "another step is resumed")
            require(not self.steps or self.steps[step].is_in(target), "other values are resumed")


save_async = portackpt.save_async
WEIGHTS = {
    "save_step": 10,
    "save_file": 5,
    "restore_any_step": 2,
    "bring_back": 1.5,
    "resume": 2,
    "new_run": 0.5,
    "rename": 1,
    "copy": 1,
    "damage": 1,
    "kill": 3,
    "ctrl_c": 3,
}


def play(top, seed, log):
    """The first fault, if any, and how often each action was taken."""
    history, taken = History(top, seed, log), Counter()
    for action in history.chance.choices(list(WEIGHTS), WEIGHTS.values(), k=ACTIONS_IN_A_HISTORY):
        log(action)
        taken[action] += 1
        try:
            getattr(history, action)()
            history.check()
        except Exception as error:
            log(traceback.format_exc(), sorted(os.listdir(history.folder)))
            return f"{error if isinstance(error, Fault) else repr(error)}, after {action}", taken
    return None, taken


def play_in_a_child(seed, log):
    with tempfile.TemporaryDirectory() as top:
        outcome = Path(top, "outcome.json")
        if (child := os.fork()) == 0:
            try:
                signal.alarm(SECONDS_TO_HANG)
                outcome.write_text(json.dumps(play(Path(top), seed, log)))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return json.loads(outcome.read_text()) if outcome.exists() else ("it hangs or dies", {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=float("inf"))
    parser.add_argument("--histories", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("CheckpointManager", "convert", "load", "restore"):
        getattr(portackpt, name)  # imported once, not by each child
    log = functools.partial(print, flush=True) if arguments.verbose else lambda *_: None
    end, taken, found, count = time.monotonic() + 60 * arguments.minutes, Counter(), {}, 0
    for seed in itertools.islice(itertools.count(arguments.first), arguments.histories):
        if time.monotonic() > end:
            break
        fault, actions = play_in_a_child(seed, log)
        taken, count = taken + Counter(actions), count + 1
        if fault:
            found.setdefault(fault, []).append(seed)
            print(f"seed {seed}: {fault}", file=sys.stderr, flush=True)
    print(f"{count} histories, {taken.total()} actions: {dict(taken)}")
    for fault, seeds in sorted(found.items()):
        print(f"{len(seeds)} times, first with the seed {seeds[0]}: {fault}")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
