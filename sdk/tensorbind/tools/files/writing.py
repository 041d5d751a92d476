"""Writes results in forms that load without pickle."""

import csv
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorbind.cache import replacing
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError
from tensorbind.tools.files.non_finite import spelled_out
from tensorbind.tools.files.tables import escaped

_SUFFIXES = (".npz", ".npy", ".json", ".csv")


def flatten(values: Mapping[str, Any]) -> dict[str, Array]:
    """Results as arrays of NumPy's own types. Such arrays are shared, and anything else is copied.

    bfloat16 and the narrower types are widened, which is exact. A sequence becomes `name.0`, `name.1`, ...
    and maps become `name.keys` and `name.values`. An optional output with no value is left out.
    """
    flat: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.keys": np.array(list(value)), f"{name}.values": np.array(list(value.values()))}
        elif _are_like_maps(value):
            rows = [list(row.values()) for row in value]
            flat |= {f"{name}.keys": np.array(list(value[0])), f"{name}.values": np.array(rows)}
        elif isinstance(value, list) and value:
            flat |= flatten({f"{name}.{index}": item for index, item in enumerate(value)})
        elif value is not None:
            flat[name] = _native(np.asarray(value))
    return flat


def check_destination(path: Path) -> None:
    """Refuse, before any work is done, a path that `write_arrays` could not use."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ArgumentError(
            f"Cannot write arrays to {path}. Name a file that ends in {', '.join(_SUFFIXES)}."
        )


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write flattened arrays in the format that the suffix names. A failure leaves any old file as it was."""
    check_destination(path)
    suffix = path.suffix.lower()
    if suffix in (".npy", ".csv") and len(arrays) != 1:
        raise ArgumentError(
            f"A {suffix} file holds one array, but there are {len(arrays)}. Use .npz or .json, or pick one "
            "output with --only."
        )
    if suffix in (".json", ".csv") and any(array.dtype.kind == "c" for array in arrays.values()):
        raise ArgumentError(f"A {suffix} file cannot hold complex numbers. Use .npz.")
    with replacing(path) as scratch:
        {".npz": _npz, ".npy": _npy, ".json": _json, ".csv": _csv}[suffix](scratch, arrays)


def _npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, so it would misread an output named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _npy(path: Path, arrays: Mapping[str, Array]) -> None:
    [array] = arrays.values()
    with path.open("wb") as file:
        np.save(file, array, allow_pickle=False)


def _json(path: Path, arrays: Mapping[str, Array]) -> None:
    path.write_text(json.dumps({name: spelled_out(array) for name, array in arrays.items()}) + "\n", "utf-8")


def _csv(path: Path, arrays: Mapping[str, Array]) -> None:
    [(name, array)] = arrays.items()
    if array.ndim > 2:
        raise ArgumentError(
            f"A .csv file holds two axes, but {name!r} has shape {list(array.shape)}. Use .npz."
        )
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = (array if array.ndim == 2 else array.reshape(-1, 1)).tolist()
        if array.dtype.kind == "U":
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(escaped, row) for row in rows)
        else:
            csv.writer(file).writerows(rows)


def _are_like_maps(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(row, Mapping) and list(row) == list(value[0]) for row in value)
    )


def _native(array: Array) -> Array:
    dtype = DataType.of(array.dtype)
    if array.dtype.kind == "S":
        return np.asarray(np.strings.decode(array, "utf-8", "backslashreplace"))
    if dtype is DataType.STRING:
        return array.astype(str)
    if dtype.is_extended:
        return array.astype(np.float32 if dtype.kind == "float" else np.int8)
    return array
