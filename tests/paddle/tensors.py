"""Fills the tensors of the table's cases.

The hints are a range such as 0..1, a LoD, or one of these words: ties (few distinct values), distinct, nan,
boxes, odd (flat and inverted boxes too), stored (a parameter) and array (a list of two tensors).
"""

import ast
import math

import numpy as np


def filled(tensor, random):
    """The array, and its LoD."""
    contents, *hints = tensor.recipe
    lod = next((ast.literal_eval(hint) for hint in hints if hint.startswith("[")), [])
    if contents.startswith(("[", "(")):
        return np.array(ast.literal_eval(contents), tensor.element), lod
    shape = [int(size) for size in contents.split(",") if size]
    default = "0..1" if tensor.element == "bool" else "0..9" if tensor.element == "uint8" else "-3..3"
    low, high = map(float, next((hint for hint in hints if ".." in hint), default).split(".."))
    if "boxes" in hints or "odd" in hints:
        values = _boxes(shape, random, is_odd="odd" in hints)
    elif "distinct" in hints:
        values = random.permutation(math.prod(shape)).reshape(shape)
    elif "float" not in tensor.element:
        values = random.integers(low, high, shape, endpoint=True)
    elif "ties" in hints:
        values = low + random.integers(0, 13, shape) * (high - low) / 12
    else:
        values = random.uniform(low, high, shape)
    if "nan" in hints:
        values.flat[::2] = np.nan
    return np.array(values, tensor.element), lod


def _boxes(shape, random, *, is_odd):
    half = [*shape[:-1], 2]
    if is_odd:
        corners, sizes = random.integers(0, 8, half) / 2, random.integers(-3, 9, half) / 2
    else:
        corners, sizes = random.uniform(0, 9, half), random.uniform(2, 20, half)
    return np.concatenate([corners, corners + sizes], -1)
