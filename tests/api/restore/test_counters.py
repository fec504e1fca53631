"""By default, a class's own code tells its counters from its settings."""

import argparse
import ast
import enum
import time

import pytest
import torch
from support.processes import in_fresh_process, run_python
from support.resuming import Run, descend, lists
from support.training import Net, batch, weights
from support.trees import assert_same
from torch import nn

import portackpt
from portackpt import Difference, MismatchError

pytestmark = pytest.mark.unjudged


class Schedule:
    def __init__(self, period):
        self.period, self.ticks = period, 0

    def tick(self):
        self.ticks += 1
        return self.ticks / self.period


class Annealed(Net):
    def __init__(self, order="ab", seed=0, dropout=0.0, temperature=1.0):
        super().__init__(order, seed, dropout)
        self.calls, self.temperature, self.best, self.scales = 0, temperature, None, []
        self.schedule, self.a.visits = Schedule(10), 0
        self.register_buffer("drift", torch.zeros(4), persistent=False)
        self.register_buffer("queue", torch.zeros(1, 4))

    def forward(self, x):
        self.calls += 1
        self.a.visits += 2
        self.temperature = max(0.1, self.temperature * 0.9)
        self.late = getattr(self, "late", 0) + 1
        self.drift.lerp_(x.mean(0), 0.1)
        self.queue = torch.cat([self.queue, x[:1]])
        if self.best is None or x.sum() < self.best:
            self.best = x.sum().item()
        self.scales.append(self.schedule.tick())
        scale = sum(self.scales) + self.calls + self.a.visits + self.late + self.best
        return super().forward(x + self.drift + self.queue.mean()) * scale / self.temperature


class Counting(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=1e-4)
        self.warmup = Schedule(100)
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 1e-4 * self.warmup.tick() / self.steps**0.5
        super().step()


class Training(Run):
    def __init__(self, order, seed):
        model = Annealed(order, seed)
        self.tree = {"model": model, "optimizer": Counting(model.parameters())}

    def step(self, number):
        return descend(self.tree["optimizer"], self.tree["model"](batch(number)).pow(2).mean())


def resume(file):
    return Training.resumed(file)


def test_a_run_whose_model_and_optimizer_count_continues(file):
    expected = Training.saved(file)
    assert in_fresh_process(resume, file) == expected


def test_counters_are_taken_while_a_changed_setting_stays_and_is_listed(file):
    (saved := Annealed(dropout=0.5))(batch(0))
    portackpt.save(saved, file)
    target = Annealed(dropout=0.1)
    target.schedule = Schedule(20)
    report = portackpt.restore(target, file)
    assert (target.calls, target.temperature, target.schedule.ticks) == (1, 0.9, 1)
    assert (target.drop.p, target.schedule.period) == (0.1, 20)
    expected = {Difference("drop/p", 0.5, 0.1), Difference("schedule/period", 10, 20)}
    assert expected <= set(report.differences)


def test_attributes_false_keeps_the_counters_too(file):
    (saved := Training("ab", 0)).advance(range(2))
    portackpt.save(saved.tree, file)
    target = Training("ab", 0).tree
    portackpt.restore(target, file, attributes=False, exclude="model/queue")
    assert (target["model"].calls, target["optimizer"].steps) == (0, 0)


WITHOUT_SOURCE = """
import sys, torch, portackpt
class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
    def forward(self):
        self.calls += 1
(saved := Counting())()
portackpt.save(saved, sys.argv[1])
portackpt.restore(target := Counting(), sys.argv[1])
print(target.calls)
"""


@pytest.mark.slow
def test_a_class_that_has_no_source_file_is_read_too(file):
    assert run_python("-c", WITHOUT_SOURCE, file).stdout.strip() == "1"


class Staged(Net):
    def __init__(self):
        super().__init__()
        self.stage, self.is_hooked = 0, False

    def begin(self, stage):
        self.stage = stage
        if not self.is_hooked:
            self.register_forward_hook(print)
            self.is_hooked = True


def test_what_the_code_does_not_explain_is_refused_with_three_ways_on(file):
    saved = Staged()
    saved.stage, saved.is_hooked, saved.from_outside = 2, True, 5
    portackpt.save({"model": saved}, file)

    def restored(**options):
        target = Staged()
        target.from_outside = 0
        nn.init.zeros_(target.a.weight)
        try:
            portackpt.restore({"model": target}, file, **options)
        except MismatchError as error:
            assert not target.a.weight.any()
            return str(error)
        assert_same(weights(target), weights(saved))
        return target.stage, target.is_hooked, target.from_outside

    message = restored()
    assert "model/stage is 2 in the file but 0 in the target" in message
    advised = ast.literal_eval(message.rpartition("exclude=")[2])
    assert advised == ["model/stage", "model/is_hooked", "model/from_outside"]
    assert restored(attributes=True) == (2, True, 5)
    assert restored(attributes=False) == restored(exclude=advised) == (0, False, 0)


class Merging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.adapter, self.merged = nn.Parameter(torch.randn(4, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


def test_an_adapter_that_was_saved_merged_is_never_added_twice(file):
    portackpt.save(saved := nn.Sequential(Merging()).eval(), file)
    with pytest.raises(MismatchError, match="0/merged is True in the file but False"):
        portackpt.restore(nn.Sequential(Merging()), file)
    portackpt.restore(on_request := nn.Sequential(Merging()), file, attributes=True)
    portackpt.restore(in_eval := nn.Sequential(Merging()).eval(), file)
    for target in (on_request, in_eval):
        assert_same(target(batch(0)), saved(batch(0)))


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.initialized = nn.Parameter(torch.zeros(4)), False

    def forward(self, x):
        if not self.initialized:
            self.bias.data.copy_(-x.mean(0))
            self.initialized = True
        return x + self.bias


def test_a_flag_that_describes_restored_weights_goes_with_them(file):
    (saved := ActNorm())(batch(0))
    portackpt.save(saved, file)
    portackpt.restore(target := ActNorm(), file)
    assert_same(target(batch(1)), saved(batch(1)))


class Rotary(nn.Module):
    def __init__(self, base, dropout=0.0):
        super().__init__()
        self.base, self.dropout = base, dropout
        self.table, self.projection = 1 / base ** torch.arange(4.0), torch.randn(4)


class Noise(nn.Module):
    def __init__(self, base, dropout=0.0):
        super().__init__()
        self.base, self.dropout = base, dropout
        self.table, self.projection = self._betas().cumprod(0), torch.randn(4)

    def _betas(self):
        return torch.linspace(0.5, self.base, 4)


class Config:
    def __init__(self, base):
        self.base = base


class Configured(nn.Module):
    def __init__(self, base, dropout=0.0):
        super().__init__()
        self.config, self.dropout = Config(base), dropout
        self.table, self.projection = base * torch.ones(4).numpy(), torch.randn(4)


@pytest.mark.parametrize("cls", [Rotary, Noise, Configured])
def test_an_array_that_is_derived_from_a_changed_setting_is_refused(file, cls):
    portackpt.save({"m": (saved := cls(10.0))}, file)
    with pytest.raises(MismatchError, match=r"m/table is computed from .*exclude=\['m/table'\]$"):
        portackpt.restore({"m": cls(500.0)}, file)
    for options, base in [
        ({"exclude": "m/table"}, 500.0),
        ({"attributes": False}, 500.0),
        ({"attributes": True}, 10.0),
    ]:
        portackpt.restore({"m": (target := cls(500.0))}, file, **options)
        assert getattr(target, "config", target).base == base
        assert_same((target.table, target.projection), (cls(base).table, saved.projection))
    portackpt.restore({"m": (target := cls(10.0, dropout=0.5))}, file)
    assert_same(target.projection, saved.projection)


class Cached(nn.Linear):
    def __init__(self, as_buffer):
        super().__init__(1, 1)
        if as_buffer:
            self.register_buffer("table", None, persistent=False)
        self.length = 0
        self._build(4)

    def _build(self, length):
        self.table = torch.arange(float(length))

    def forward(self, length):
        if length > self.length:
            self.length = length
            self._build(length)
        self.table = self.table.to("cpu")
        return self.table[:length]


@pytest.mark.parametrize(("as_buffer", "length"), [(True, 4), (False, 9)])
def test_a_cached_length_and_its_table_still_agree(file, as_buffer, length):
    (saved := Cached(as_buffer))(9)
    (target := Cached(as_buffer))(4)
    portackpt.save(saved, file)
    report = portackpt.restore(target, file)
    assert (target.length, len(target.table), lists(report, "length")) == (
        length,
        length,
        as_buffer,
    )
    assert target(7).tolist() == list(range(7))


class WithExtraState(nn.Module):
    def __init__(self):
        super().__init__()
        self.epoch = 0

    def get_extra_state(self):
        return self.epoch

    def set_extra_state(self, state):
        self.epoch = state


def test_what_load_code_restores_raises_no_question(file):
    (saved := WithExtraState()).epoch = 3
    portackpt.save(saved, file)
    portackpt.restore(target := WithExtraState(), file)
    assert target.epoch == 3


class Tracing(nn.Module):
    def __init__(self):
        super().__init__()
        seen = self.seen = []
        self.register_forward_hook(lambda *_: seen.append(len(seen)))

    def forward(self):
        self.seen.append("call")


def test_a_list_that_only_the_constructor_binds_stays_the_same_object(file):
    (saved := Tracing())()
    portackpt.save(saved, file)
    portackpt.restore(target := Tracing(), file)
    target()
    assert target.seen == ["call", 1, "call", 3]


class Promoting(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.total = torch.zeros(1)

    def add(self, value):
        self.total = self.total + value


def test_an_attribute_keeps_the_dtype_that_the_run_gave_it(file):
    (saved := Promoting()).add(torch.tensor([0.1], dtype=torch.float64))
    portackpt.save(saved, file)
    portackpt.restore(target := Promoting(), file)
    assert_same(target.total, saved.total)


class Diffusion(nn.BatchNorm1d):
    def __init__(self, end, momentum=0.1):
        super().__init__(4, momentum=momentum)
        self.end = end
        self.register_buffer("betas", torch.linspace(0, end, 3))


def test_a_buffer_that_is_derived_from_a_changed_setting_is_refused_too(file):
    (saved := Diffusion(1.0))(batch(0))
    portackpt.save(saved, file)
    with pytest.raises(MismatchError, match="betas is computed from the saved end"):
        portackpt.restore(Diffusion(2.0), file)
    portackpt.restore(target := Diffusion(2.0, momentum=0.5), file, exclude="betas")
    assert_same((target.betas, target.running_mean), (Diffusion(2.0).betas, saved.running_mean))


class InAList(nn.Linear):
    def __init__(self, base):
        super().__init__(1, 1)
        self.base, self.tables = base, [base ** torch.arange(4.0) for _ in range(2)]


class Table(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.table = base ** torch.arange(4.0)


class InAChild(nn.Linear):
    def __init__(self, base):
        super().__init__(1, 1)
        self.base, self.child = base, Table(base)


@pytest.mark.parametrize("cls", [InAList, InAChild])
def test_a_derived_array_is_found_in_a_list_and_in_a_child(file, cls):
    portackpt.save(cls(10.0), file)
    with pytest.raises(MismatchError, match="is computed from the saved base"):
        portackpt.restore(cls(500.0), file)


class Recurrent(nn.Linear):
    def __init__(self, args):
        super().__init__(1, 1)
        self.args, self.calls, self.hidden = args, 0, torch.zeros(args.width)
        self.register_buffer("table", args.base ** torch.arange(2.0), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.hidden = x.tanh()
        if len(x) > len(self.table):
            self.table = self.args.base ** torch.arange(float(len(x)))


def test_changed_arguments_neither_block_state_nor_get_the_old_cache(file):
    (saved := Recurrent(argparse.Namespace(width=2, base=10.0, resume=None)))(torch.ones(2))
    portackpt.save(saved, file)
    target = Recurrent(argparse.Namespace(width=2, base=500.0, resume="run.h5"))
    portackpt.restore(target, file)
    assert_same((target.hidden, target.calls, target.table[1].item()), (saved.hidden, 1, 500.0))


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


class Phased(nn.Linear):
    def __init__(self, start=1.0, **options):
        super().__init__(1, 1)
        self.start, self.temperature, self.options = start, start, options
        self.steps, self.is_warm, self.name, self.phase = 0, bool(start), "warm", Phase.WARM
        self.best, self.began = start, time.perf_counter()

    def step(self):
        self.steps += 1
        if self.steps == 1:
            self.is_warm, self.name, self.phase = False, "main", Phase.MAIN
        if self.steps / 4 < self.best:
            self.best = self.steps / 4
        self.options["seen"] = True

    def set_epoch(self, epoch):
        self.temperature = self.start * 0.9**epoch


def test_what_starts_from_an_argument_and_then_changes_never_starts_over_in_silence(file):
    (saved := Phased(rate=0.1)).step()
    saved.set_epoch(3)
    portackpt.save(saved, file)
    with pytest.raises(MismatchError) as refusal:
        portackpt.restore(target := Phased(rate=0.2), file)
    unclear = ast.literal_eval(str(refusal.value).rpartition("exclude=")[2])
    assert sorted(unclear) == ["name", "options", "temperature"]
    portackpt.restore(target, file, exclude=unclear)
    assert (target.is_warm, target.phase, target.best) == (False, Phase.MAIN, 0.25)


def test_arguments_that_a_factory_attaches_are_settings(file):
    (saved := Net())._model_args, (target := Net())._model_args = {}, {"drop_rate": 0.1}
    portackpt.save(saved, file)
    assert lists(portackpt.restore(target, file), "_model_args")
    assert target._model_args == {"drop_rate": 0.1}
