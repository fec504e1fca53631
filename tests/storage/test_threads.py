import os

import pytest
from support.processes import run_python

CODE = "from portackpt import _core; print(_core.usable_cores())"


def cores(**settings):
    unset = dict.fromkeys(("LOCAL_WORLD_SIZE", "PORTACKPT_THREADS"), "")
    return int(run_python("-c", CODE, env=unset | settings).stdout)


def test_ranks_on_one_machine_share_its_cores():
    assert cores(LOCAL_WORLD_SIZE=str(os.cpu_count())) == 1
    assert cores(LOCAL_WORLD_SIZE="1") == cores()


def test_the_setting_overrides_the_rest():
    assert cores(PORTACKPT_THREADS="40", LOCAL_WORLD_SIZE="8") == 40


@pytest.mark.parametrize("text", ["0", "-2", "many"])
def test_a_setting_that_is_no_count_is_ignored(text):
    assert cores(PORTACKPT_THREADS=text, LOCAL_WORLD_SIZE=text) == cores()
