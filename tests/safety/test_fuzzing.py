import sys

import pytest
from support import forging
from support.fuzzing import campaign, dcp_folders, formats, libraries, mutations, samples
from support.kinds import TYPES
from support.processes import in_fresh_process

import portackpt

pytestmark = [
    pytest.mark.unjudged,
    pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer needs fork and /proc"),
]


def fuzz(folder, numbers, packages=()):
    running = campaign.Campaign(folder, packages)
    return list(running.findings(numbers)), running.totals


@pytest.mark.parametrize(
    "numbers", [range(60), pytest.param(range(60, 700), marks=pytest.mark.slow)], ids=str
)
def test_edited_files_are_loaded_or_refused(numbers, tmp_path):
    findings, totals = in_fresh_process(fuzz, tmp_path, numbers)
    assert findings == []
    assert totals["successful calls"] > totals["files"] > 0.9 * len(numbers)


@pytest.mark.slow
@pytest.mark.parametrize("package", libraries.installed())
def test_edited_files_of_other_libraries_are_loaded_or_refused(package, tmp_path):
    findings, totals = in_fresh_process(fuzz, tmp_path, range(200), [package])
    assert findings == []
    assert totals["successful calls"] > totals["files"] > 180


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "number"),
    [("", 24951), ("jax", 696), ("jax", 41231)],
    ids=["untied state that expands", "a dtype that JAX lacks", "a weak type that JAX refuses"],
)
def test_rare_edits_are_loaded_or_refused(package, number, tmp_path):
    if package and package not in libraries.installed():
        pytest.skip(f"{package} is not installed")
    found, totals = in_fresh_process(fuzz, tmp_path, range(number, number + 1), package.split())
    assert (found, totals["files"]) == ([], 1)


def fuzz_formats(folder, cls, count):
    running = cls(folder)
    return list(running.findings(range(count))), running.totals


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "count"), [(formats.FormatCampaign, 500), (dcp_folders.FolderCampaign, 100)]
)
def test_edited_files_of_other_formats_are_loaded_or_refused(tmp_path, cls, count):
    findings, totals = in_fresh_process(fuzz_formats, tmp_path, cls, count)
    assert findings == []
    assert totals["successful calls"] > totals["files"] == count


def fuzz_a_load_that_runs_code(folder):
    running = campaign.Campaign(folder)
    portackpt.load = lambda *_, **__: eval("1")
    return [details for _, _, details in running.findings(range(1))]


@pytest.mark.slow
def test_the_fuzzer_notices_code_that_runs(tmp_path):
    [details] = in_fresh_process(fuzz_a_load_that_runs_code, tmp_path)
    assert "the file caused compile" in details


@pytest.mark.filterwarnings("ignore")
def test_the_samples_use_every_type():
    roots = [forging.nodes_of(make()) for make in samples.SAMPLES]
    links = [link for root in roots for link in mutations.places(root)]
    used = {group.children[name].type for group, name, _ in links}
    # These paths are as the other two, and only a pickle has a call.
    assert TYPES - used == {"pure_posix_path", "windows_path", "call"}
