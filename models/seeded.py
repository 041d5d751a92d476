"""Benchmark models of real architectures with seeded random weights. They need no download.

Their outputs mean nothing, but they depend strongly on the input and are stable against rounding, so a
GPU's results can be checked against the CPU's.
"""

import numpy as np
from onnx import TensorProto

from models.graph import Graph
from models.transformer import Transformer, seeded_weights

ENCODER_VOCABULARY = 30522
ENCODER_HEADS = 12
DECODER_CONTEXT = 1024


def resnet50(float16: bool = False, *, side: int = 224, depths: tuple[int, ...] = (3, 4, 6, 3)) -> bytes:
    """ResNet-50 v1.5 with batch normalisation folded in: `x` [batch, 3, 224, 224] to `logits` [batch, 1000].

    With `float16` the input and output are float16 too. Both variants have exactly the same weights.
    A smaller `side`, or fewer and smaller `depths`, give a small model of the same kind.
    """
    dtype = np.float16 if float16 else np.float32
    random = np.random.default_rng(50)
    graph = Graph("resnet50")

    def parameters(shape: tuple[int, ...], gain: float) -> list[np.ndarray]:
        weight = random.standard_normal((shape[0], np.prod(shape[1:])), dtype=np.float32)
        # Filters that sum to zero drop the offset that each Relu adds, which would drown the input.
        weight -= weight.mean(axis=1, keepdims=True)
        weight *= gain * weight.shape[1] ** -0.5
        bias = 0.01 * random.standard_normal(shape[0])
        return [array.astype(np.float16).astype(dtype) for array in (weight.reshape(shape), bias)]

    def conv(x: str, channels: int, filters: int, size: int, stride: int = 1, gain: float = 1.6) -> str:
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return graph.node("Conv", x, *parameters((filters, channels, size, size), gain), **window)

    x = graph.node("Relu", conv(graph.input("x", dtype, ["batch", 3, side, side]), 3, 64, 7, 2))
    x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width, blocks in zip((64, 128, 256, 512), depths, strict=False):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            branch = graph.node("Relu", conv(x, channels, width, 1))
            branch = graph.node("Relu", conv(branch, width, width, 3, stride))
            branch = conv(branch, width, 4 * width, 1, gain=0.6)
            shortcut = conv(x, channels, 4 * width, 1, stride, gain=1.2) if block == 0 else x
            x, channels = graph.node("Relu", graph.node("Add", branch, shortcut)), 4 * width
    features = graph.node("Flatten", graph.node("GlobalAveragePool", x))
    logits = graph.node("Gemm", features, *parameters((1000, channels), 16), transB=1, name="logits")
    graph.output(logits, dtype, ["batch", 1000])
    return graph.serialize()


def encoder_weights() -> dict[str, np.ndarray]:
    weights = seeded_weights(vocabulary=ENCODER_VOCABULARY, positions=512, width=384, layers=6, seed=6)
    weights["token_types"] = np.random.default_rng(7).normal(0, 0.02, (2, 384)).astype(np.float32)
    return weights


def encoder() -> bytes:
    """A float32 BERT with the size, inputs and output of all-MiniLM-L6-v2, for up to 512 tokens.

    Positions are counted from the mask, so no node reads a shape and a CUDA graph can hold them all.
    """
    weights = encoder_weights()
    graph = Transformer("encoder", weights, ENCODER_HEADS)
    axes = ["batch_size", "sequence_length"]
    ids, mask, types = (
        graph.input(name, np.int64, axes) for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    positions = graph.node("CumSum", mask, 1, exclusive=1)
    x = graph.node("Gather", weights["wte.weight"], ids)
    x = graph.node("Add", x, graph.node("Gather", weights["token_types"], types))
    x = graph.node("Add", x, graph.node("Gather", weights["wpe.weight"], positions))
    x = graph.normalize(x, "ln_f")

    hidden = graph.node("Sub", np.float32(1), graph.node("Cast", mask, to=TensorProto.FLOAT))
    penalty = graph.node("Unsqueeze", graph.node("Mul", hidden, np.float32(-1e4)), [1, 2])
    for layer in range(graph.layers):
        block = f"h.{layer}"
        attended = graph.attend(*graph.query_key_value(x, block), penalty, block)
        x = graph.normalize(graph.node("Add", attended, x), f"{block}.ln_1")
        x = graph.node("Add", graph.feed_forward(x, block, tanh=False), x)
        x = graph.normalize(x, f"{block}.ln_2", "last_hidden_state" if layer == graph.layers - 1 else "")
    graph.output(x, np.float32, [*axes, graph.width])
    return graph.serialize()


def decoder(*, layers: int = 6, heads: int = 12, width: int = 768, vocabulary: int = 50257) -> bytes:
    """A float32 GPT-2, by default of distilgpt2's size, with a cache under the names that Optimum gives it.

    It takes `input_ids`, `position_ids` and `past_key_values.*`, and has no mask.
    """
    weights = seeded_weights(
        vocabulary=vocabulary, positions=DECODER_CONTEXT, width=width, layers=layers, seed=0
    )
    graph = Transformer("decoder", weights, heads)
    ids, positions = (graph.input(name, np.int64, ["batch", "new"]) for name in ("input_ids", "position_ids"))
    graph.output("logits", np.float32, ["batch", "new", vocabulary])

    def remember(new: str, slot: str) -> str:
        past = graph.input(f"past_key_values.{slot}", np.float32, ["batch", heads, "past", graph.head_size])
        graph.output(f"present.{slot}", np.float32, ["batch", heads, "past + new", graph.head_size])
        return graph.node("Concat", past, new, axis=2, name=f"present.{slot}")

    start = graph.node("Gather", graph.node("Shape", "past_key_values.0.key"), 2)
    end = graph.node("Add", start, graph.node("Gather", graph.node("Shape", ids), 1))
    own = graph.node("Unsqueeze", graph.node("Range", start, end, 1), [1])
    ahead = graph.node("Greater", graph.node("Range", 0, end, 1), own)
    penalty = graph.node("Where", ahead, np.finfo(np.float32).min, np.float32(0))

    x = graph.node("Gather", weights["wte.weight"], ids)
    x = graph.node("Add", x, graph.node("Gather", weights["wpe.weight"], positions))
    for layer in range(layers):
        block = f"h.{layer}"
        query, key, value = graph.query_key_value(graph.normalize(x, f"{block}.ln_1"), block)
        key, value = remember(key, f"{layer}.key"), remember(value, f"{layer}.value")
        x = graph.node("Add", x, graph.attend(query, key, value, penalty, block))
        x = graph.node("Add", x, graph.feed_forward(graph.normalize(x, f"{block}.ln_2"), block, tanh=True))
    graph.node("MatMul", graph.normalize(x, "ln_f"), weights["wte.weight"].T, name="logits")
    return graph.serialize()
