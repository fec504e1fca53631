import functools
import itertools
import shutil

import pytest
from native.builds import ROOT, run
from release import distributions, exchange
from release.environments import ENVIRONMENTS, install


@pytest.fixture(scope="module")
def python_of(tmp_path_factory):
    sdist = distributions.make_sdist(tmp_path_factory.mktemp("sdist"))
    return functools.cache(lambda environment: install(environment, sdist))


@pytest.fixture(scope="module")
def exchange_in(python_of):
    def call(environment, job, folder):
        done = run(
            python_of(environment),
            exchange.__file__,
            job,
            folder,
            PYTHONPATH=ROOT / "tests",
        )
        assert done.split() == exchange.OPTIMIZERS

    return call


@pytest.mark.parametrize("environment", ENVIRONMENTS, ids=str)
def test_the_tests_pass(environment, python_of, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    source = distributions.copy_checkout(tmp_path)
    shutil.rmtree(source / "portackpt")  # so that only the installed package can be imported
    # Of the slow tests, those that depend most on the versions of torch and fsspec.
    chosen = ["-k", "not slow or sharded or dcp or lightning or test_s3", "-n2", "--dist=loadfile"]
    report = run(python_of(environment), "-m", "pytest", *chosen, folder=source)
    print(environment, report.splitlines()[-1])


@pytest.mark.parametrize(("saver", "resumer"), [*itertools.permutations(ENVIRONMENTS, 2)], ids=str)
def test_a_run_rebuilds_and_resumes_under_another_torch(saver, resumer, exchange_in, tmp_path):
    exchange_in(saver, "save", tmp_path)
    exchange_in(resumer, "resume", tmp_path)
