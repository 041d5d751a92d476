"""ONNX's own cases for its operators."""

import functools
import warnings

import numpy as np
import onnx.numpy_helper


@functools.cache
def operator_cases():
    """Every test in the process shares them, so copy a model before changing it."""
    with warnings.catch_warnings(action="ignore"):
        # It is what load_model_tests(kind="node") gives, but that older releases of onnx read from disk.
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


def feeds_of(case):
    names = [value.name for value in case.model.graph.input]
    return dict(zip(names, map(_as_input, case.data_sets[0][0]), strict=False))


def _as_input(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value
