"""Fits as netCDF files. ``docs/file-format.md`` describes the layout."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_models.core import codec, files
from ppl_models.core.errors import DataError
from ppl_models.results import keyed_storage
from ppl_models.results.keyed_storage import Deferred, KeyedResults
from ppl_models.results.queries import FitQueries

if TYPE_CHECKING:
    import xarray as xr

FORMAT = 2
_VERSION = "ppl_models_format"
_GROUP = "ppl_models"
# HDF5 ends text at a null character, and UTF-8 has no lone surrogates.
_UNWRITABLE = re.compile(r"[\x00\ud800-\udfff]")


def _checksum(arrays: list[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def save(fit: FitQueries[Any], path: str | os.PathLike[str]) -> None:
    """Write ``fit`` to ``path``, or raise and leave whatever is there as it was."""
    target, tree = _target(path), _arviz_groups(fit)
    variables, other_draws = _place_draws(fit, tree)
    arrays: list[np.ndarray] = []
    with _explaining_failure():
        node = codec.encode(replace(fit, draws=other_draws or None), arrays)
        manifest = json.dumps({"fit": node, "draws": variables})
        _rebuilt(json.loads(manifest)["fit"], arrays)
    stored_draws = [tree["posterior"][name].values for name in variables.values()]
    _write(target, tree, arrays, manifest, stored_draws)


def save_keyed(keyed: KeyedResults, path: str | os.PathLike[str]) -> None:
    """`save`, for the fits of many keys."""
    target = _target(path)
    with _explaining_failure():
        arrays, node = keyed_storage.encode(keyed)
        manifest = json.dumps({"keys": node, "draws": {}})
        for result in keyed_storage.decode(json.loads(manifest)["keys"], arrays).results.values():
            if isinstance(result, Deferred):
                result.make()
    _write(target, {}, arrays, manifest, [])


def _target(path: str | os.PathLike[str]) -> Path:
    target = files.writable_path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save the fit: there is no folder {os.fspath(target.parent)!r}."
        )
    return target


def _write(
    target: Path,
    tree: dict[str, "xr.Dataset"],
    arrays: list[np.ndarray],
    manifest: str,
    stored_draws: list[np.ndarray],
) -> None:
    """Write ArviZ's groups in ``tree`` together with the library's own."""
    import xarray as xr

    arrays = [*arrays, np.frombuffer(manifest.encode(), np.uint8)]
    own = xr.Dataset({f"array_{i}": (f"length_{i}", array) for i, array in enumerate(arrays)})
    root = xr.Dataset(attrs={_VERSION: FORMAT, "checksum": _checksum(arrays + stored_draws)})
    with files.replacing(target) as temporary:
        whole = xr.DataTree.from_dict({**tree, _GROUP: own, "/": root})
        whole.to_netcdf(temporary, engine="h5netcdf")


def _arviz_groups(fit: FitQueries[Any]) -> dict[str, "xr.Dataset"]:
    """Any draws as ArviZ reads them without this library, with labels that netCDF can hold."""
    from ppl_models.results import groups

    if fit.draws is None or fit.report is None:
        return {}
    stored = groups.stored_groups(fit.problem, fit.draws, fit.report.sample_stats)
    return {name: _for_netcdf(group) for name, group in stored.items()}


def _for_netcdf(group: "xr.Dataset") -> "xr.Dataset":
    def writable(label: object) -> str:
        return _UNWRITABLE.sub(lambda match: f"U+{ord(match[0]):04X}", str(label))

    texts = {
        dim: np.array([writable(label) for label in labels.values], str)
        for dim, labels in group.coords.items()
        if labels.dtype.kind not in "iuf"
    }
    return group.assign_coords(texts).rename({name: writable(name) for name in group.variables})


def _place_draws(
    fit: FitQueries[Any], tree: dict[str, "xr.Dataset"]
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The variable of ``posterior`` that holds each parameter's draws, and any other draws.

    Draws that only repeat a fixed value are in neither, once another parameter gives their number.
    """
    from ppl_models.results import groups

    posterior = tree["posterior"].data_vars if tree else dict[str, np.ndarray]()
    names, variables, others = groups.node_names(fit.problem.layout), {}, {}
    for name, draws in (fit.draws or {}).items():
        variable = names[name]
        if variable in posterior and np.array_equal(posterior[variable], draws, equal_nan=True):
            variables[name] = variable
        elif not (variables and (draws == fit.values[name]).all()):
            others[name] = draws
    return variables, others


@contextmanager
def _explaining_failure() -> Iterator[None]:
    """Turn any error in encoding a fit, or in reading it back, into a `DataError`."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot save the fit. {error}") from None
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        raise DataError(
            "Cannot save the fit, since one of its priors or labels could not be read back "
            f"({type(error).__name__}: {error}). Use a simpler prior, or text for the labels, "
            "and fit again."
        ) from error


def _rebuilt(node: codec.Node, arrays: list[np.ndarray]) -> FitQueries[Any]:
    fit = codec.decode(node, arrays)
    if not isinstance(fit, FitQueries):
        raise DataError("it holds no fit.")
    return fit


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` or `save_keyed` wrote. Nothing in the file is run."""
    import xarray as xr

    with files.file_path(path).open("rb") as file:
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


def _read(tree: "xr.DataTree") -> FitQueries[Any] | KeyedResults:
    if _VERSION not in tree.attrs:
        raise DataError("it was not written by ppl_models.")
    if tree.attrs[_VERSION] not in range(1, FORMAT + 1):
        raise DataError(
            f"it has format {tree.attrs[_VERSION]}, and this version reads formats up to "
            f"{FORMAT}. Upgrade ppl_models."
        )
    group = tree.children[_GROUP].dataset
    arrays = [group[f"array_{i}"].values for i in range(len(group))]
    manifest = json.loads(arrays[-1].tobytes())
    draws = {
        name: np.asarray(tree["posterior"][stored]) for name, stored in manifest["draws"].items()
    }
    if _checksum([*arrays, *draws.values()]) != tree.attrs["checksum"]:
        raise DataError("its checksum does not match, so it is damaged or has been edited.")
    if "keys" in manifest:
        return keyed_storage.decode(manifest["keys"], arrays[:-1])
    fit = _rebuilt(manifest["fit"], arrays)
    draws |= fit.draws or {}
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
