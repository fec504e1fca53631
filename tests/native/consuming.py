"""A user's CMake project, built against the library and run on a trained model."""

import torch
from native import samples
from native.builds import ROOT, build, run

import portackpt

CONSUMER = ROOT / "tests/native/consumer"


def assert_gives_pythons_scores(program, file):
    tree = portackpt.load(file)
    lines = run(program, file).splitlines()
    scores = torch.tensor([[float(score) for score in line.split()] for line in lines])
    torch.testing.assert_close(scores, tree["model"](tree["points"]), atol=1e-4, rtol=1e-5)
    assert (scores.argmax(1) == tree["labels"]).float().mean() > 0.9


def assert_serves_a_project(folder, file, **settings):
    build(CONSUMER, folder / "consumer", **settings)
    samples.example.main(file)
    assert_gives_pythons_scores(folder / "consumer/classify", file)
    assert run(folder / "consumer/print_step", file) == "100\n"
