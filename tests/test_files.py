"""Overwritten files keep their permissions, and damaged ones are refused."""

import stat

import arviz as az
import h5py
import numpy as np
import pytest
import xarray as xr
from examples import shifted_mean

import bayes_sens as bs

WRITERS = pytest.mark.parametrize("write", [bs.Fit.save, bs.Fit.report])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return shifted_mean().save(tmp_path_factory.mktemp("saved") / "fit.nc")


@WRITERS
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_overwritten_file_keeps_its_mode(write, mode, tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    path.chmod(mode)
    write(shifted_mean(), path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.stat().st_size > 1000


@WRITERS
def test_a_read_only_file_is_refused(write, tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(bs.InputError, match="read-only"):
        write(shifted_mean(), path)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def damaged(saved, folder, start, new):
    content = bytearray(saved.read_bytes())
    assert start > 0
    assert content[start : start + len(new)] != new
    content[start : start + len(new)] = new
    (folder / "damaged.nc").write_bytes(content)
    return folder / "damaged.nc"


def first_chunk(saved, name):
    with h5py.File(saved) as file:
        return file[name].id.get_chunk_info(0)


@pytest.mark.parametrize("name", ["posterior/mean", "bayes_sens/numbers"])
def test_a_damaged_block_fails_the_checksum_of_hdf5(saved, tmp_path, name):
    path = damaged(saved, tmp_path, first_chunk(saved, name).byte_offset, bytes(4096))
    with pytest.raises(bs.InputError, match="damaged"):
        bs.load(path)
    with pytest.raises(OSError, match="filter"), az.from_netcdf(path, engine="h5netcdf") as tree:
        tree.load()


def test_a_chunk_zeroed_with_its_checksum_is_refused(saved, tmp_path):
    chunk = first_chunk(saved, "observed_data/outcome")
    with pytest.raises(bs.InputError, match="damaged"):
        bs.load(damaged(saved, tmp_path, chunk.byte_offset, bytes(chunk.size)))


def test_one_changed_digit_of_the_manifest_is_refused(saved, tmp_path):
    start = saved.read_bytes().find(b"Normal(0, 5)")
    with pytest.raises(bs.InputError, match="damaged"):
        bs.load(damaged(saved, tmp_path, start, b"Normal(0, 7)"))


def test_a_file_that_xarray_has_added_to_still_loads(saved, tmp_path):
    tree = xr.load_datatree(saved)
    tree["mine"] = xr.Dataset({"x": ("row", np.arange(3))})
    tree.to_netcdf(tmp_path / "more.nc")
    assert bs.load(tmp_path / "more.nc").explain() == shifted_mean().explain()
