"""Small convolutional models, and a comparison that does not use the rewriter's own check."""

import numpy as np
import onnx

from tensorbind.graph.editing import Graph
from tensorbind.graph.rewriting import PASSES
from tests.support import graphs


def weights(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.5, 1.5, shape).astype(np.float32) - (len(shape) > 3)


CONSTANTS = {
    "w1": weights(4, 4, 1, 1),
    "w3": weights(4, 4, 3, 3),
    "depthwise": weights(4, 1, 3, 3),
    "grouped": weights(6, 2, 3, 3),
    "up": weights(4, 4, 2, 2),
    "up_to_one": weights(4, 1, 2, 2),
    "bias": weights(4),
    "each": weights(4, 1, 1),
    "one": weights(1),
    "columns": weights(8),
    "wide": weights(4, 1024),
    "offsets": weights(1024),
    "zero": np.zeros(1, np.float32),
}


def build(body, inputs="float[n, 4, h, w] x", outputs="float[a, b, c, d] y"):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return onnx.load_from_string(graphs.model(f"({inputs}) => ({outputs}) {{ {body} }}", **used))


def operators(model):
    return " ".join(node.op_type for node in model.graph.node)


def unchecked(model):
    graph = Graph(model)
    for step in PASSES.values():
        step(graph)
    return graph.to_model()


def assert_equivalent(original, rewritten, shape=(3, 4, 6, 8), **others):
    onnx.checker.check_model(rewritten, full_check=True)
    feeds = {"x": np.random.default_rng(1).normal(size=shape).astype(np.float32), **others}
    before, after = (
        graphs.session(each.SerializeToString()).run(None, feeds) for each in (original, rewritten)
    )
    for found, wanted in zip(after, before, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
