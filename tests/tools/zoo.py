"""Small models for the tests of the tools and the command line."""

from pathlib import Path

import numpy as np
import onnx

from tests.support import graphs

WEIGHTS = np.arange(8, dtype=np.float32).reshape(4, 2)
X = np.array([[1.5, -2, 3, 0.25], [4, 5, 6.125, 7]], np.float32)
Y = X @ WEIGHTS


def parse(graph, *, opset=18, **weights):
    return onnx.load_model_from_string(graphs.model(graph, opset=opset, **weights))


def save(path, model, **options):
    onnx.save(model, path, "protobuf", **options)
    return Path(path)


def linear(weights=WEIGHTS):
    rows, columns = weights.shape
    return parse(f"(float[batch, {rows}] x) => (float[batch, {columns}] y) {{ y = MatMul(x, w) }}", w=weights)


def identity(declared):
    return parse(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}", opset=21)


def sum_and_difference():
    return parse(
        "(float[n] a, float[n] b) => (float[n] sum, float[n] gap) { sum = Add(a, b) gap = Sub(a, b) }"
    )


def encoder():
    """Takes token ids below 10, as BERT takes them."""
    return parse(
        """(int64[batch, length] input_ids, int64[batch, length] attention_mask,
            int64[batch, length] token_type_ids) => (float[batch, length] hidden) {
            shifted = Add(input_ids, token_type_ids)
            embedded = Gather(table, shifted)
            mask = Cast<to = 1>(attention_mask)
            hidden = Mul(embedded, mask)
        }""",
        table=np.arange(10, dtype=np.float32) + 0.5,
    )


def decoder():
    """Has a key-value cache that grows."""
    return parse(
        """(float[1, 1] x, float[1, past] "past_key_values.0.key", float[1, past] "past_key_values.0.value")
            => (float[1, 1] y, float[1, total] "present.0.key", float[1, total] "present.0.value") {
            "present.0.key" = Concat<axis = 1>("past_key_values.0.key", x)
            "present.0.value" = Concat<axis = 1>("past_key_values.0.value", x)
            y = ReduceSum("present.0.key")
        }"""
    )


def classifier():
    """Gives a list of maps, as scikit-learn's converter does."""
    return parse(
        """(float[n, 2] x) => (seq(map(int64, float)) scores) {
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(x)
        }"""
    )


def renamed(model, name):
    """`model` with its first input called `name`."""
    old = model.graph.input[0].name
    model.graph.input[0].name = name
    for node in model.graph.node:
        node.input[:] = [name if one == old else one for one in node.input]
    return model


def recurrent(weight):
    """Its first step, from zeros, does not depend on `weight`."""
    text = "(float[1, 4] x, float[1, 4] h) => (float[1, 4] hn) { a = Mul(h, w) b = Add(a, x) hn = Tanh(b) }"
    return parse(text, w=np.float32(weight))


def language_model(scale=1):
    """Has a mask, positions and a context of 40 tokens. `scale` counts only from the second step on."""
    random = np.random.default_rng(0)
    return parse(
        """(int64[b, new] input_ids, int64[b, total] attention_mask, int64[b, new] position_ids,
            float[b, past, 4] past_key) => (float[b, new, 4] logits, float[b, total, 4] present_key)
            <int64[1] one = {1}, int64[1] two = {2}> {
            tokens = Gather(words, input_ids)
            at = Gather(places, position_ids)
            key = Add(tokens, at)
            present_key = Concat<axis = 1>(past_key, key)
            old = ReduceSum(past_key, one)
            scaled = Mul(old, scale)
            mask = Cast<to = 1>(attention_mask)
            weights = Unsqueeze(mask, two)
            seen = Mul(present_key, weights)
            context = ReduceSum(seen, one)
            logits = Sum(key, context, scaled)
        }""",
        words=random.random((100, 4), np.float32),
        places=random.random((40, 4), np.float32),
        scale=np.float32(scale),
    )
