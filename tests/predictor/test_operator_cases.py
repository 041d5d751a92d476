"""ONNX's own operator cases: whatever `session.run` runs gives the identical result through the handles."""

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.graph.comparison import scaled_error
from tensorbind.runtime.environment import release
from tensorbind.runtime.plain import plain_session
from tests.support.operator_cases import feeds_of, operator_cases


def identical(ours, theirs):
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(identical, ours, theirs))
    if not isinstance(theirs, np.ndarray):
        return ours == theirs
    if theirs.dtype == object:
        return ours.tolist() == theirs.tolist()
    # session.run gives float8 as its bit patterns.
    same_type = ours.dtype == theirs.dtype or (theirs.dtype == np.uint8 and "float8" in ours.dtype.name)
    return same_type and ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes()


def through_handles(p, feeds):
    for name, value in feeds.items():
        if value is not None:
            p.get_input_handle(name).copy_from_cpu(value)
    p.run()
    return [p.get_output_handle(name).copy_to_cpu() for name in p.get_output_names()]


@pytest.mark.timeout(900)
def test_every_case_that_session_run_runs_is_identical_twice_running():
    compared, different = 0, {}
    for case in operator_cases():
        config = tb.Config(case.model, threads=1)
        feeds = feeds_of(case)
        try:
            session = plain_session(config)
            expected = [session.run(None, feeds) for _ in range(2)]
        except Exception:
            continue
        compared += 1
        try:
            with tb.create_predictor(config) as p:
                results, passes = [through_handles(p, feeds) for _ in range(2)], p.applied_passes()
        except tb.TensorbindError as error:
            different[case.name] = str(error)
            continue
        if passes.applied:  # Passes change the rounding.
            if max(map(scaled_error, expected[0], results[0])) > 1e-5:
                different[case.name] = f"another result after {passes.applied}"
        elif not identical(results, expected):
            different[case.name] = "another result"
    assert different == {}
    assert compared > (1600 if release() >= (1, 32) else 1000)
    print(f"{compared} cases compared")
