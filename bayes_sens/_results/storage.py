"""Saving and loading fits: netCDF and JSON, with no pickle."""

import json
import zlib
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.progress import progress, progress_shown
from bayes_sens._core.terms import Estimand, Outline, Parameter
from bayes_sens._results import findings
from bayes_sens._results.archive import Archive, Record
from bayes_sens._results.files import replacing
from bayes_sens._results.reader import Reader
from bayes_sens._results.table import Table, ordered_index

if TYPE_CHECKING:
    from bayes_sens._api.fit import Fit

FORMAT_VERSION = 1
GROUP = "bayes_sens"


def save(fit: Fit, path: str | PathLike[str]) -> Path:
    """Write a fit's draws, its record and its findings."""
    with replacing(path) as temporary:
        _compute_defaults(fit)
        numbers = _Numbers()
        manifest = {
            "record": asdict(fit._record),
            "findings": {key: numbers.encode(v) for key, v in fit._posterior.findings.items()},
        }
        attrs = {"format_version": FORMAT_VERSION, "manifest": json.dumps(manifest, default=_plain)}
        tree = fit.idata.copy()
        tree[GROUP] = xr.DataTree(
            xr.Dataset({"numbers": ("number", numbers.joined())}, attrs=attrs)
        )
        tree[GROUP].attrs["checksums"] = json.dumps(_checksums(tree))
        tree.to_netcdf(temporary, engine="h5netcdf", encoding=_with_fletcher32(tree))
    return Path(path)


def read(path: str | PathLike[str]) -> Archive:
    """Read what `save` wrote."""
    refusal = f"{str(path)!r} is not a fit written by Fit.save, or it is damaged."
    with Path(path).open("rb") as file:
        try:
            tree = xr.load_datatree(file, engine="h5netcdf")
            group = tree.children[GROUP]
            found = int(group.attrs["format_version"])
            archive = _archive(tree, group) if found == FORMAT_VERSION else None
        except Exception as error:  # HDF5 reports damage with errors of many types.
            raise InputError(refusal) from error
    if archive is None:
        raise InputError(
            f"{str(path)!r} has format version {found}, and this release of bayes_sens reads "
            f"version {FORMAT_VERSION}. Upgrade bayes_sens."
        )
    return archive


def _compute_defaults(fit: Fit) -> None:
    """Ask for every finding that a call with default settings reads."""
    if isinstance(fit._posterior, Archive):
        return
    tables = [fit.compare, fit.ignorance, fit.diagnose]
    others = [partial(fit._finding, f) for f in (findings.extremes, findings.figure_data)]
    requests = [*tables, *others, *Reader(fit).default_requests()]
    with progress_shown(fit._posterior.progressbar):
        for request in progress(requests, "Saving"):
            # A plot that this problem cannot have is refused again, in words, when it is asked for.
            with suppress(InputError):
                request()


def _with_fletcher32(tree: xr.DataTree) -> dict[str, Any]:
    """Ask for HDF5's checksum, which every reader verifies, on each array that can have one."""
    return {
        node.path: {
            name: {"fletcher32": True}
            for name, v in node.to_dataset(inherit=False).variables.items()
            if v.dtype.kind in "biuf" and v.ndim and v.size
        }
        for node in tree.subtree
    }


def _checksums(tree: xr.DataTree) -> dict[str, int]:
    """Cover what HDF5's checksum cannot: text, and a chunk zeroed along with its checksum."""
    sums = {"manifest": zlib.crc32(tree[GROUP].attrs["manifest"].encode())}
    for node in tree.subtree:
        for name, v in node.variables.items():
            content: Any
            if v.dtype.kind in "biuf":  # NaN has several bit patterns.
                content = np.ascontiguousarray(
                    np.where(np.isnan(v.values), np.nan, v.values), "<f8"
                )
            elif v.dtype.kind in "OUT":
                content = "\0".join(map(str, v.values.flat)).encode()
            else:
                continue
            sums[f"{node.path}/{name}"] = zlib.crc32(content, zlib.crc32(str(v.dims).encode()))
    return sums


def _archive(tree: xr.DataTree, group: xr.DataTree) -> Archive:
    stated = json.loads(group.attrs.get("checksums", "{}"))
    if damaged := stated.items() - _checksums(tree).items():
        raise ValueError(f"The checksum fails for {listing(name for name, _ in damaged)}.")
    manifest = json.loads(group.attrs["manifest"])
    numbers = np.asarray(group["numbers"])
    saved = {key: _decode(finding, numbers) for key, finding in manifest["findings"].items()}
    outline = _tuples(manifest["record"]["outline"])
    outline["parameters"] = {k: Parameter(**_tuples(v)) for k, v in outline["parameters"].items()}
    outline["estimands"] = {k: Estimand(**_tuples(v)) for k, v in outline["estimands"].items()}
    record = Record(**manifest["record"] | {"outline": Outline(**outline)})
    return Archive(record, tree.drop_nodes(GROUP), saved)


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}


def _plain(value: np.generic | Array) -> Any:
    return value.tolist()


class _Numbers:
    """Describes findings in JSON, and gathers their floating-point arrays into one."""

    def __init__(self) -> None:
        self._arrays, self._size = [np.empty(0)], 0

    def joined(self) -> Array:
        return np.concatenate(self._arrays)

    def _array(self, array: Array) -> dict[str, Any]:
        if array.dtype.kind != "f":
            return {"shape": array.shape, "items": array.ravel().tolist()}
        self._arrays.append(array.ravel())
        self._size += array.size
        return {"shape": array.shape, "start": self._size - array.size}

    def _variables(self, variables: Any) -> dict[str, Any]:
        return {
            name: {"dims": v.dims, "attrs": v.attrs} | self._array(v.values)
            for name, v in variables.items()
        }

    def encode(self, finding: Table | xr.Dataset | None) -> dict[str, Any] | None:
        if finding is None:
            return None
        if isinstance(finding, xr.Dataset):
            return {
                "variables": self._variables(finding.data_vars),
                "coords": self._variables(finding.coords),
                "attrs": finding.attrs,
            }
        return {
            "index": finding.index.tolist(),
            "index_names": list(finding.index.names),
            "columns": {name: self._array(column.to_numpy()) for name, column in finding.items()},
            "attrs": finding.attrs,
        }


def _decode(finding: dict[str, Any] | None, numbers: Array) -> Table | xr.Dataset | None:
    def array(entry: dict[str, Any]) -> Array:
        if "items" in entry:
            return np.reshape(entry["items"], entry["shape"])
        return numbers[entry["start"] :][: int(np.prod(entry["shape"]))].reshape(entry["shape"])

    def variables(entries: dict[str, Any]) -> dict[str, tuple]:
        return {name: (v["dims"], array(v), v["attrs"]) for name, v in entries.items()}

    if finding is None:
        return None
    if "variables" in finding:
        data, coords = variables(finding["variables"]), variables(finding["coords"])
        return xr.Dataset(data, coords, finding["attrs"])
    labels, names = finding["index"], finding["index_names"]
    index = ordered_index(labels, names) if len(names) > 1 else pd.Index(labels, name=names[0])
    table = Table({name: array(v) for name, v in finding["columns"].items()}, index=index)
    table.attrs = finding["attrs"]
    return table
