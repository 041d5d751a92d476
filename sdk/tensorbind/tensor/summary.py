"""A tensor in one line of text."""

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import NotReadyError, ShapeError
from tensorbind.place import CPU
from tensorbind.tensor.slot import Slot

_MOST_SHOWN = 16


def of_layout(slot: Slot, shape: list[int]) -> str:
    """The inside of a tensor's repr. Never waits, allocates or raises."""
    region = slot.region
    facts = [f"name={slot.name!r}"] if slot.name else []
    facts += [f"shape={shape}", f"dtype={slot.element()}", f"place={slot.place()}"]
    if labels := slot.known_labels():
        facts.append(f"labels={labels}")
    if slot.format:
        facts.append(f"stored={slot.format.name}{list(slot.format.stored)}")
    if slot.lod:
        facts.append(f"sequences={[len(level) - 1 for level in slot.lod]}")
    if region and not region.is_contiguous:
        facts.append(f"strides={list(region.strides)}")
    if slot.shared:
        facts.append("shared")
    if region is None:
        facts.append("no data")
    elif slot.has_lasting_memory():  # A run on another thread may be writing a handle's.
        facts += [] if region.writable else ["read-only"]
        if region.place == CPU and not slot.format and 0 < slot.numel() <= _MOST_SHOWN:
            values = np.array2string(region.host(), separator=", ", precision=4)
            facts.append(f"values={' '.join(values.split())}")
    return ", ".join(facts)


def of_values(slot: Slot) -> str:
    """The mean, maximum and minimum, or why there are none. Copies the values; blocks."""
    if slot.is_unallocated():
        return "no data"
    try:
        values = slot.copy_out(None)
    except NotReadyError:
        return "no data"
    except ShapeError:
        return "values in an unknown order"
    numeric = isinstance(values, np.ndarray) and values.dtype.kind not in "OUST"
    return _statistics(values) if numeric else "not numbers"


def _statistics(values: Array) -> str:
    """Mean, maximum and minimum. NaNs are counted apart, and complex numbers go by their magnitude."""
    if not values.size:
        return "no elements"
    dtype = DataType.of(values.dtype)
    with np.errstate(all="ignore"):
        if dtype.kind in ("int", "bool"):
            whole = values.astype(np.int8) if dtype.is_extended else values
            return f"mean={whole.mean(dtype=np.float64):g}, max={int(whole.max())}, min={int(whole.min())}"
        real = abs(values) if dtype.kind == "complex" else values
        real = real.astype(np.float32) if dtype.is_extended else real
        missing = np.isnan(real)
        count = int(np.count_nonzero(missing))
        if count == real.size:
            return f"mean=nan, max=nan, min=nan, nan={count}"
        real = real[~missing] if count else real
        mean = real.mean(dtype=np.float64)
        if not np.isfinite(mean):  # The sum can overflow where the mean does not.
            mean = (real.astype(np.float64) / real.size).sum()
    text = f"mean={mean:g}, max={float(real.max()):g}, min={float(real.min()):g}"
    return f"{text}, nan={count}" if count else text
