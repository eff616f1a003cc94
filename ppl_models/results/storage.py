"""Fits as netCDF files. ``docs/file-format.md`` describes the layout."""

import json
import os
import uuid
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppl_models.core import codec
from ppl_models.core.errors import DataError
from ppl_models.results.bound import BoundModel
from ppl_models.results.fit import Fit

FORMAT = 1
_VERSION = "ppl_models_format"
_GROUP = "ppl_models"


def _checksum(arrays: list[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def save(fit: Fit[Any], path: str | os.PathLike[str]) -> None:
    import xarray as xr

    from ppl_models.results import groups

    problem = fit.problem
    if not isinstance(fit.problem, BoundModel):
        raise DataError(
            "A file cannot hold your program's code. Save the draws with fit.idata.to_netcdf(path)."
        )
    arrays: list[np.ndarray] = []
    manifest = {"fit": codec.encode(replace(fit, draws=None), arrays), "draws": {}}
    tree = {}
    if fit.draws is not None and fit.report is not None:
        # The draws are stored once, where ArviZ can read them without this library.
        tree = groups.stored_groups(problem, fit.draws, fit.report.sample_stats)
        manifest["draws"] = {
            name: groups.node_name(name)
            for name in fit.draws
            if groups.node_name(name) in tree["posterior"]
        }
        tree = {
            name: group.assign_coords(
                {
                    dim: group[dim].values.astype(str)
                    for dim in group.coords
                    if group[dim].dtype.kind not in "iuf"
                }
            )
            for name, group in tree.items()
        }
    arrays.append(np.frombuffer(json.dumps(manifest).encode(), np.uint8))
    tree[_GROUP] = xr.Dataset(
        {f"array_{i}": (f"length_{i}", array) for i, array in enumerate(arrays)}
    )
    stored_draws = [tree["posterior"][name].values for name in manifest["draws"].values()]
    tree["/"] = xr.Dataset(attrs={_VERSION: FORMAT, "checksum": _checksum(arrays + stored_draws)})

    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save the fit: there is no folder {os.fspath(path.parent)!r}."
        )
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        xr.DataTree.from_dict(tree).to_netcdf(temporary, engine="h5netcdf")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a fit written by `Fit.save`. Nothing in the file is run.

    Examples
    --------
    >>> import tempfile, ppl_models as ppl
    >>> fit = ppl.HMM(2, "normal").fit([0.1, -0.3, 0.2, 4.1, 3.8, 4.4, 0.0, 0.4])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(f"{folder}/fit.nc")
    ...     ppl.load(f"{folder}/fit.nc").params.equals(fit.params)
    True
    """
    import xarray as xr

    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf", decode_cf=False) as tree:
                return _read(tree)
        except Exception as error:
            reason = (
                error
                if isinstance(error, DataError)
                else (
                    f"it is damaged or was not written by ppl_models ({type(error).__name__}: "
                    f"{error})"
                )
            )
            raise DataError(f"Cannot load {os.fspath(path)!r}: {reason}") from error


def _read(tree: Any) -> Fit[Any]:
    if _VERSION not in tree.attrs:
        raise DataError("it was not written by ppl_models.")
    if tree.attrs[_VERSION] != FORMAT:
        raise DataError(
            f"it has format {tree.attrs[_VERSION]}, and this version reads format {FORMAT}. "
            "Upgrade ppl_models."
        )
    arrays = [tree[_GROUP][f"array_{i}"].values for i in range(len(tree[_GROUP].data_vars))]
    manifest = json.loads(arrays[-1].tobytes())
    draws = {name: tree["posterior"][stored].values for name, stored in manifest["draws"].items()}
    if _checksum([*arrays, *draws.values()]) != tree.attrs["checksum"]:
        raise DataError("its checksum does not match, so it is damaged or has been edited.")
    fit = codec.decode(manifest["fit"], arrays)
    if not isinstance(fit, Fit):
        raise DataError("it holds no fit.")
    if not draws:
        return fit
    lead = next(iter(draws.values())).shape[:2]
    return replace(
        fit,
        draws={
            name: draws.get(name, np.broadcast_to(value, lead + value.shape))
            for name, value in fit.values.items()
        },
    )
