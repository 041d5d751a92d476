"""Small padded models, and what they should give for one sequence."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from onnx import TensorProto

import tensorbind as tb
from models.graph import Graph
from tensorbind.ragged.step.padding import Padder

AXES = ["batch", "length"]
MIXER = {"inputs": "x", "mask": "mask", "positions": "positions", "lengths": "lengths", "pad_value": 77}


def mixer(batch="batch", length="length"):
    """Any slip in the mask, the positions, the lengths or the order changes `mixed` or `total`."""
    graph = Graph("mixer")
    x = graph.input("x", np.float32, [batch, length, 2])
    mask = _column(graph, graph.input("mask", np.bool_, [batch, length]), 2)
    positions = _column(graph, graph.input("positions", np.int32, [batch, length]), 2)
    lengths = _column(graph, graph.input("lengths", np.int64, [batch]), 1)
    total = graph.node("ReduceSum", graph.node("Mul", x, mask), [1], keepdims=0)
    graph.node("Add", total, lengths, name="total")
    graph.node("Add", graph.node("Mul", x, positions), graph.node("Unsqueeze", "total", [1]), name="mixed")
    graph.output("mixed", np.float32, [batch, length, 2])
    graph.output("total", np.float32, [batch, 2])
    return graph.serialize()


def _column(graph, value, axis):
    return graph.node("Unsqueeze", graph.node("Cast", value, to=TensorProto.FLOAT), [axis])


def echo(**inputs):
    """`NAME_out` is input NAME, which is given as a shape, or as a type and a shape."""
    graph = Graph("echo")
    for name, declared in inputs.items():
        dtype, shape = declared if isinstance(declared, tuple) else (np.float32, declared)
        graph.output(
            graph.node("Identity", graph.input(name, dtype, shape), name=f"{name}_out"), dtype, shape
        )
    return graph.serialize()


def lookup(positions):
    """Like BERT, it knows 10 words and fails beyond `positions` elements."""
    graph = Graph("lookup")
    words = graph.node("Gather", np.arange(10, dtype=np.float32), graph.input("ids", np.int64, AXES))
    length = graph.node("Shape", "ids", start=1)
    table = graph.node("Slice", np.full(positions, 100, np.float32), [0], length)
    graph.output(graph.node("Add", words, table, name="y"), np.float32, AXES)
    return graph.serialize()


def load(model, device="cpu", **settings):
    return tb.create_predictor(tb.Config(model, device=device, threads=1, ragged=tb.Ragged(**settings)))


def sequences(lengths, seed=0):
    """Small whole numbers, so that every sum is exact."""
    random = np.random.default_rng(seed)
    return [random.integers(-9, 10, (length, 2)).astype(np.float32) for length in lengths]


def run(predictor, **inputs):
    """Each output as a list of sequences if it is ragged, and otherwise as an array."""
    ragged = {spec.name for spec in predictor.input_specs() if spec.ragged}
    for name, value in inputs.items():
        handle = predictor.get_input_handle(name)
        (handle.copy_from_sequences if name in ragged else handle.copy_from_cpu)(value)
    predictor.run()
    handles = {spec: predictor.get_output_handle(spec) for spec in predictor.get_output_names()}
    return {
        spec.name: handles[spec.name].to_sequences() if spec.ragged else handles[spec.name].copy_to_cpu()
        for spec in predictor.output_specs()
    }


def as_lists(arrays):
    return [array.tolist() for array in arrays]


def check_mixer(predictor, data, first_position=0):
    """Run the mixer, compare with each sequence's own result, and return the shape that each ran at."""
    with recorded_groups() as groups:
        results = run(predictor, x=data)
    totals = [x.sum(axis=0) + len(x) for x in data]
    mixed = [x * (np.arange(len(x))[:, None] + first_position) + t for x, t in zip(data, totals, strict=True)]
    assert results["total"].tolist() == as_lists(totals)
    assert as_lists(results["mixed"]) == as_lists(mixed)
    shapes = {index: (group.rows, group.widths[0]) for group in groups for index in group.indices.tolist()}
    return [shapes[index] for index in range(len(data))]


@contextmanager
def recorded_groups():
    """A list of the groups that run inside the block."""
    groups, original = [], Padder.feeds

    def feeds(self, batch, group, placements):
        groups.append(group)
        return original(self, batch, group, placements)

    with patch.object(Padder, "feeds", feeds):
        yield groups
