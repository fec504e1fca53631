"""Each way to spread a model goes on exactly, and restores under each of the others."""

import pytest
import torch
from support import parallel
from support.parallel import Net, Run
from support.ranks import on_ranks

import portackpt

pytestmark = pytest.mark.slow
if not hasattr(torch.distributed.fsdp, "FSDPModule") or torch.__version__ < "2.7":
    pytest.skip("this torch has no FSDP2 on a CPU", allow_module_level=True)


def train_and_save(folder, layouts):
    """What each run had when it saved, and two steps later."""
    found = {}
    for layout in layouts:
        run = Run(layout).train(2)
        portackpt.save(run.state, folder / layout, collective=True)
        found[layout] = run.values(), run.train(2).values()
    return found


def resume(folder, layouts, saved, is_same_count):
    for source, (at_save, later) in saved.items():
        for layout in layouts:
            run = Run(layout, seed=9)
            report = portackpt.restore(run.state, folder / source, collective=True)
            assert run.values() == at_save, (source, layout)
            assert report.missing + report.unexpected + report.mismatched == [], (source, layout)
            after = run.train(2).values()
            assert after != at_save
            if layout == source and is_same_count:
                assert after == later, layout
                assert not report.differences, layout


@pytest.fixture(scope="module", params=[2, 4])
def saved(request, tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("layouts"), request.param
    layouts = parallel.ON_ANY + parallel.ON_FOUR * (count == 4)
    return folder, count, on_ranks(count, train_and_save, folder, layouts)[0]


def test_each_layout_goes_on_exactly_and_restores_under_each_other(saved):
    folder, count, values = saved
    on_ranks(count, resume, folder, list(values), values, True)


def test_each_layout_restores_on_three_ranks(saved):
    folder, _, values = saved
    on_ranks(3, resume, folder, parallel.ON_ANY, values, False)


def test_one_plain_process_restores_each_layout(saved):
    folder, _, values = saved
    for layout, (at_save, _) in values.items():
        run = Run("alone", seed=9)
        portackpt.restore(run.state, folder / layout)
        assert run.values() == at_save, layout


def test_one_plain_process_rebuilds_the_whole_model_and_its_optimizer(saved):
    folder, _, values = saved
    for layout, (at_save, _) in values.items():
        portackpt.convert(folder / layout, folder / "merged.h5")
        for name in (layout, "merged.h5"):
            state = portackpt.load(folder / name, trusted=[Net, parallel.Block])
            run = Run("alone")
            run.model = run.wrapped = state["model"]
            run.optimizer, run.state = state["optimizer"], state
            assert type(run.model) is Net
            assert type(run.optimizer) is torch.optim.AdamW
            assert list(run.model.blocks) == ["0", "1", "2", "3"]
            assert run.model.blocks["0"].twin.weight is run.model.blocks["0"].up.weight
            assert not run.model.blocks["1"].up.bias.requires_grad
            assert run.values() == at_save, layout
            assert run.train(1).values() != at_save


def resume_on_meta(folder, layouts, saved):
    for layout in layouts:
        run = Run(layout, device="meta")
        portackpt.restore(run.state, folder / layout, collective=True)
        assert run.values() == saved[layout][0], layout
        assert run.train(2).values() == saved[layout][1], layout


def test_a_model_that_was_built_on_meta_gets_memory_and_goes_on(saved):
    folder, count, values = saved
    layouts = [name for name in values if name not in ("ddp", "zero")]  # DDP takes no such model
    on_ranks(count, resume_on_meta, folder, layouts, values)


def test_one_process_hands_its_run_to_each_layout(tmp_path):
    run = Run("alone").train(2)
    portackpt.save(run.state, tmp_path / "alone")
    saved = {"alone": (run.values(), None)}
    on_ranks(4, resume, tmp_path, parallel.ON_ANY + parallel.ON_FOUR, saved, False)
