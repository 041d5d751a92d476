"""Small convolutional models, and a comparison that does not use the rewriter's own check."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import onnx

import tensorbind as tb
from tensorbind.graph import catalogue
from tensorbind.graph.editing import Target
from tensorbind.graph.rewriting import apply_passes, passes_named
from tensorbind.graph.verification import Rewrite
from tensorbind.runtime.plain import plain_session
from tensorbind.runtime.rewriting import load_part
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
    "far": np.float32([452000]),
    "zero": np.zeros(1, np.float32),
}


def build(body, inputs="float[n, 4, h, w] x", outputs="float[a, b, c, d] y"):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return onnx.load_from_string(graphs.model(f"({inputs}) => ({outputs}) {{ {body} }}", **used))


def operators(model):
    return " ".join(node.op_type for node in model.graph.node)


def rewritten(model, *names, device="cpu", checked=True):
    """The result of these passes, by default all, on a CPU with few threads."""
    every = catalogue.PASSES.keys() - {catalogue.IN_PLACE}
    passes = passes_named(names or catalogue.worth_trying(every, lambda _: True, device))
    with nullcontext() if checked else patch.object(Rewrite, "fault", lambda *_: None):
        return apply_passes(model, passes, load_part, lambda tensor: tensor.raw_data, Target(device, True))


def unchecked(model, *names, **settings):
    """A pass must be right by its preconditions. The check is only a net."""
    result = rewritten(model, *names, checked=False, **settings)
    assert result.rejected == {}
    return result.model


def as_it_is(model):
    return plain_session(tb.Config(model, optimization="none", threads=1))


def assert_same_results(original, changed, feeds, message=""):
    """On each of `feeds` that the original accepts, which must be some."""
    before, after = as_it_is(original), plain_session(tb.Config(changed, threads=1))
    accepted = 0
    for feed in feeds:
        try:
            expected = before.run(None, feed)
        except Exception:
            continue
        accepted += 1
        for found, wanted in zip(after.run(None, feed), expected, strict=True):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * scale, strict=True, err_msg=message)
    assert accepted, message


def assert_equivalent(original, changed, shape=(3, 4, 6, 8), **others):
    onnx.checker.check_model(changed, full_check=True)
    x = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    assert_same_results(original, changed, [{"x": x, **others}])
