"""LSTM, GRU and plain recurrent layers."""

from typing import Any

import numpy as np

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.writer import CannotLowerError, Value, Writer

# ONNX's operator, and which of Paddle's gates each of its gates is.
_CELLS = {
    "LSTM": ("LSTM", [0, 3, 1, 2]),
    "GRU": ("GRU", [1, 0, 2]),
    "RNN_TANH": ("RNN", [0]),
    "RNN_RELU": ("RNN", [0]),
}


@lowers("rnn")
def rnn(g: Writer, op: Call) -> tuple[Any, ...]:
    if op.dropout_prob and op.num_layers > 1 and not op.is_test:
        raise CannotLowerError("with dropout and is_test=False. Call eval() before the export")
    (kind, gates), sides = _CELLS[op.mode], 1 + op.is_bidirec
    order = np.arange(len(gates) * op.hidden_size).reshape(len(gates), -1)[gates].ravel()
    settings = {"hidden_size": op.hidden_size, "direction": "bidirectional" if op.is_bidirec else "forward"}
    if kind == "GRU":
        settings["linear_before_reset"] = 1
    elif kind == "RNN":
        settings["activations"] = ["Relu" if op.mode == "RNN_RELU" else "Tanh"] * sides
    lengths = op.sequence_length and op.sequence_length.cast(np.int32)

    def stacked(first: int) -> Value:
        """The list has each layer's and side's two matrices, and then their two biases."""
        each_side = op.weight_list[first : first + 2 * sides : 2]
        return g("Concat", *(weights[order].unsqueeze(0) for weights in each_side), axis=0)

    x, finals, biases = op.x, [], len(op.weight_list) // 2
    for layer in range(op.num_layers):
        first = 2 * sides * layer
        bias = g("Concat", stacked(biases + first), stacked(biases + first + 1), axis=1)
        initial = [state[layer * sides : (layer + 1) * sides] for state in op.pre_state]
        operands = [x, stacked(first), stacked(first + 1), bias, lengths, *initial]
        steps, *final = g.several(kind, operands, [x.dtype] * (1 + len(initial)), **settings)
        x = g("Reshape", steps.transpose(0, 2, 1, 3), [0, 0, sides * op.hidden_size])
        if lengths:  # An empty sequence keeps its state, where onnxruntime gives zeros.
            final = [
                g("Where", (lengths > 0).unsqueeze(1), *pair) for pair in zip(final, initial, strict=True)
            ]
        finals.append(final)
    return x, None, [g("Concat", *layers, axis=0) for layers in zip(*finals, strict=True)]
