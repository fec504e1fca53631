"""Runs numbered cases in a child process, so that a crash or a hang is a finding like any other."""

import functools
import multiprocessing
import os
import random
import resource
import signal
import time
import traceback
import warnings
from pathlib import Path

import torch

import portackpt
from support import forging

from . import checks, libraries
from .mutations import Mutator
from .samples import SAMPLES

_CPU_SECONDS_FOR_A_CASE = 3
_BYTES_FOR_A_CASE = 200 << 20


def limit_memory():
    status = Path("/proc/self/status").read_text()
    used = int(status.partition("VmData:")[2].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + _BYTES_FOR_A_CASE, resource.RLIM_INFINITY))


def _too_slow(*_):
    raise checks.TooSlow("the case takes too long")


class Campaign:
    """It takes over the process: warnings are off, and an audit hook is on."""

    def __init__(self, folder, packages=()):
        """With `packages`, it edits the samples of those optional libraries instead."""
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._file = Path(folder) / "case.h5"
        self._watch = checks.Watch(libraries.imports_of(packages))
        self._check = functools.partial(libraries.check, packages)
        self._forks = libraries.survive_a_fork(packages)
        self._context = multiprocessing.get_context("fork")
        # The case that is running, the files that were written, and the calls that succeeded.
        self._counts = self._context.RawArray("q", 3)
        self.prepare(packages)

    def prepare(self, packages):
        self._samples = libraries.samples_of(packages) if packages else SAMPLES
        self._corpus = [forging.nodes_of(make(), metadata={"a": [1]}) for make in self._samples]
        donors = [forging.nodes_of(make()) for make in SAMPLES] if packages else []
        self._mutator = Mutator([*self._corpus, *donors], libraries.texts_of(packages))
        for root, make in zip(self._corpus, self._samples, strict=True):
            forging.write(root, self._file)
            checks.exercise(self._file, make, random.Random(0), self._watch, self._check)

    def run_case(self, number):
        draw = random.Random(number)
        index = draw.randrange(len(self._samples))
        try:
            forging.write(self._mutator.mutated(self._corpus[index], draw), self._file)
        except (portackpt.Error, ValueError):
            return
        self._counts[1] += 1
        make = self._samples[index]
        self._counts[2] += checks.exercise(self._file, make, draw, self._watch, self._check)

    def _work(self, numbers, seconds, send):
        signal.signal(signal.SIGVTALRM, _too_slow)
        for number in numbers:
            if time.process_time() > seconds:
                return
            self._counts[0] = number
            limit_memory()
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_FOR_A_CASE)
            signal.setitimer(signal.ITIMER_PROF, 2 * _CPU_SECONDS_FOR_A_CASE)  # kills a loop in C
            try:
                self.run_case(number)
            except (Exception, checks.Finding) as error:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                self._watch.is_on = False
                send((checks.describe(error), number, traceback.format_exc(-6)[-2000:]))

    def findings(self, numbers, seconds=float("inf")):
        """Yields the kind, the number and the traceback of each case that fails."""
        if not self._forks:  # so a crash ends the campaign
            found = []
            self._work(numbers, seconds, found.append)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
            yield from found
            return
        before = os.times()
        while numbers and (left := seconds - _children_since(before)) > 0:
            receiver, sender = self._context.Pipe(duplex=False)
            child = self._context.Process(target=self._work, args=(numbers, left, sender.send))
            child.start()
            sender.close()
            try:
                while True:
                    yield receiver.recv()
            except EOFError:
                child.join()
            if child.exitcode == 0:
                return
            yield f"the process died with the status {child.exitcode}", self._counts[0], ""
            numbers = range(self._counts[0] + 1, numbers.stop)

    @property
    def totals(self):
        return dict(zip(("last case", "files", "successful calls"), self._counts, strict=True))


def _children_since(before):
    now = os.times()
    return now.children_user + now.children_system - before.children_user - before.children_system
