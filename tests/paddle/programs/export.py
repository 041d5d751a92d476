"""Save the small test models with real Paddle: `python export.py FOLDER [NAME...]`.

paddlepaddle 2.6.2 wrote ../fixtures/pdmodel this way, and 3.3.1 wrote ../fixtures/json.
"""

import sys
from pathlib import Path

import paddle
from paddle import nn
from paddle.base.proto.framework_pb2 import ProgramDesc
from paddle.nn import functional
from paddle.static import InputSpec


class Pair(nn.Layer):
    """Neither its inputs nor its outputs are in alphabetical order."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x, b):
        hidden = self.linear(x)
        return functional.softmax(hidden), hidden + b


class Pooled(nn.Layer):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2D(3, 4, 3)

    def forward(self, x):
        return functional.adaptive_avg_pool2d(self.convolution(x), 2)


class Unconvertible(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.linear(x)
        return paddle.lgamma((hidden - hidden * hidden).unsqueeze(1).flatten(1))


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 6)

    def forward(self, ids):
        return self.lstm(self.embedding(ids))[0]


class Twice(nn.Layer):
    """Has no parameters, and returns one value twice."""

    def forward(self, x):
        result = functional.relu(x) * 2
        return result, result


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.linear(x)
        return paddle.static.nn.cond(x[0, 0] > 0, lambda: hidden * 2, lambda: hidden - 1)


class Rectifier(nn.Layer):
    def forward(self, x):
        return functional.relu(x)


def image_network():
    layers = [
        nn.Conv2D(3, 8, 3, padding=1),
        nn.BatchNorm2D(8),
        nn.Hardswish(),
        nn.Conv2DTranspose(8, 2, 2, 2),
    ]
    return nn.Sequential(*layers)


def mobile():
    layers = [nn.Conv2D(3, 4, 3, stride=2)]
    for _ in range(8):
        layers += [nn.Conv2D(4, 4, 3, padding=1, groups=4), nn.Conv2D(4, 4, 1), nn.Tanh()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten())


def classifier():
    layers = [nn.Conv2D(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(8, 5)]
    return nn.Sequential(*layers)


def drop_call_stacks(path):
    """They hold the paths of the machine that exported the program."""
    program = ProgramDesc.FromString(path.read_bytes())
    for operator in (operator for block in program.blocks for operator in block.ops):
        for attribute in operator.attrs:
            if attribute.name == "op_callstack":
                attribute.ClearField("strings")
    path.write_bytes(program.SerializeToString())


MODELS = {
    "dense": (lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh()), {"x": [None, 4]}),
    "pair": (Pair, {"x": [None, 4], "b": [None, 2]}),
    "image": (image_network, {"x": [1, 3, 8, 8]}),
    "pooled": (Pooled, {"x": [1, 3, 10, 10]}),
    "unconvertible": (Unconvertible, {"x": [None, 4]}),
    "adaptive": (Pooled, {"x": [1, 3, None, None]}),
    "branching": (Branching, {"x": [None, 4]}),
    "rectifier": (Rectifier, {"x": [None, 4]}),
    "twice": (Twice, {"x": [None, 4]}),
    "classifier": (classifier, {"x": [1, 3, 16, 16]}),
    "mobile": (mobile, {"x": [None, 3, None, None]}),
    "recurrent": (Recurrent, {"ids": [None, None]}),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32), {"x": [2, 5, 16]}),
}


def main():
    for name in sys.argv[2:] or MODELS:
        build, inputs = MODELS[name]
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            layer = build()
            for parameter in layer.parameters():
                parameter.set_value(parameter + paddle.uniform(parameter.shape, min=0, max=0.2))
            layer.eval()
            specs = [
                InputSpec(shape, "int64" if key == "ids" else "float32", key) for key, shape in inputs.items()
            ]
            paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), f"{sys.argv[1]}/{name}")
        Path(sys.argv[1], f"{name}.pdiparams.info").unlink(missing_ok=True)
        if (program := Path(sys.argv[1], f"{name}.pdmodel")).exists():
            drop_call_stacks(program)


if __name__ == "__main__":
    main()
