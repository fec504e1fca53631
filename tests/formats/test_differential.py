"""Each format's own library judges what is read. `support.other_formats` runs many more cases."""

import pytest
from support import other_formats


@pytest.mark.parametrize(
    "numbers", [range(140), pytest.param(range(140, 840), marks=pytest.mark.slow)], ids=str
)
def test_varied_files_give_what_their_own_reader_gives(numbers):
    ends, failures = other_formats.sweep(numbers)
    assert failures == {}
    assert ends["the same"] > 0.95 * len(numbers)
