"""HDF5 1.8, the oldest that knows our object headers, reads a compressed file."""

import pytest
from file.test_other_readers import CHUNKS, assert_h5dump_reads, save_compressed
from native.builds import ROOT, run
from support.outside import need_program

pytestmark = pytest.mark.unjudged


@pytest.fixture(scope="module")
def h5dump():
    """It is kept in the checkout for the next run."""
    prefix = ROOT / "build/versions/hdf5-1.8"
    if not (prefix / "bin/h5dump").exists():
        mamba = need_program("micromamba")
        run(mamba, "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", "hdf5=1.8")
    assert "Version 1.8." in run(prefix / "bin/h5dump", "--version")
    return prefix / "bin/h5dump"


@pytest.mark.parametrize("block_size", CHUNKS)
def test_its_h5dump_reads_the_values(h5dump, block_size, file):
    assert_h5dump_reads(h5dump, file, save_compressed(file, block_size))
