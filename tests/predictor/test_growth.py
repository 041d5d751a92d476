"""Work and memory grow no faster than the job."""

import random
import sys

import numpy as np
import pytest

from tensorbind.memory.spans import Spans
from tests.support.graphs import NEGATE, floats, handles, model, predictor


def steps(work):
    """How many lines of Python it runs."""
    count, earlier = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def listed(pattern, count, separator=", "):
    return separator.join(pattern.replace("#", str(index)) for index in range(count))


def large_outputs(count):
    nodes = listed("y# = Expand(v#, size)", count, " ")
    weights = {f"v{index}": np.float32([index]) for index in range(count)}
    p = predictor(model(f"(int64[1] size) => ({listed('float[?] y#', count)}) {{ {nodes} }}", **weights))
    for size in 66_000, 66_001:
        p.run({"size": [size]})


def side_by_side(count, extra="", **settings):
    inputs, outputs = listed("float[n] x#" + extra, count), listed("float[n] y#", count)
    node = "y# = Add(x#, h#)" if extra else "y# = Neg(x#)"
    return predictor(f"({inputs}) => ({outputs}) {{ {listed(node, count, ' ')} }}", **settings)


def state(count):
    p = side_by_side(count, ", float[n] h#", state={f"y{index}": f"h{index}" for index in range(count)})
    p.get_state()
    for _ in range(2):
        p.predict({f"x{index}": [1.0] for index in range(count)})
        p.set_state(p.get_state())
        for index in range(count):
            p.get_input_handle(f"h{index}").copy_from_cpu([2.0])


def sharing(count):
    p, memory = side_by_side(count), floats(count, 2, 4)
    p.warmup(runs=1)
    for index in range(count):
        x, y = p.get_input_handle(f"x{index}"), p.get_output_handle(f"y{index}")
        x.share_external_data(memory[index, 0])
        x.set_lod([[0, 4]])
        y.share_external_data(memory[index, 1])
    p.run()


def views(count):
    [x] = handles(predictor(NEGATE), "x")
    x.reshape([2, 2])
    _views = [x.mutable_data() for _ in range(10 * count)]
    x.unset()


@pytest.mark.parametrize("job", [large_outputs, state, sharing, views])
def test_ten_times_the_job_takes_at_most_eleven_times_the_steps(job):
    job(2)
    assert steps(lambda: job(200)) <= 11 * steps(lambda: job(20))


def test_spans_find_what_a_look_at_every_range_would():
    draw, spans, ranges = random.Random(0), Spans(), {}
    for _ in range(2000):
        start, key = draw.randrange(300), draw.randrange(40)
        end = start + draw.choice([0, 1, 2, 7, 8, 100])
        expected = {(a, b, k) for k, (a, b) in ranges.items() if max(a, start) < min(b, end)}
        assert sorted(spans.overlapping(start, end)) == sorted(expected)
        spans.put(key, start, end)
        ranges[key] = start, end


@pytest.mark.parametrize("large", [1 << 13, 1 << 20])
def test_a_small_result_holds_no_large_buffer(device, large):
    p, kept = predictor(NEGATE, device), []
    for _ in range(5):
        p.run([floats(large, 1)])
        kept += p.run([floats(4, 1)])
    assert max(result._slot.region.storage.capacity for result in kept) < 1024


def test_sizes_far_apart_settle_into_buffers_of_their_own():
    p, arrays = predictor(NEGATE), [floats(10**power, 4) for power in range(6)]
    for turn in range(6):
        if turn == 3:
            before = p.stats()
        for data in arrays:
            np.testing.assert_array_equal(p.predict({"x": data})["y"], -data)
    assert p.stats() == before | {"runs": 36}
