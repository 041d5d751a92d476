"""Export every layer of `paddle.nn` with its default arguments, as one model: `python layers.py FOLDER`.

FOLDER/layers.npz holds inputs of two batch sizes, and the results of the layers themselves. Paddle's
predictor cannot be asked: it fails on the export of RReLU, and never leaves the loop of BiRNN.
"""

import inspect
import re
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

SHAPES = {"x": [4], "y": [4], "z": [4], "line": [4, 4], "plane": [4, 6, 6], "volume": [4, 6, 6, 6]}
SHAPES |= {"chance": [4], "sign": [4], "ids": [4], "label": []}
# For the layers whose names match: the arguments that have no default, and the inputs.
LAYERS = {
    r"Conv\dD(Transpose)?": ((4, 2, 3), None),
    r"(Adaptive(Avg|Max)|Avg|Max)Pool\dD": ((2,), None),
    r"(Batch|Instance)Norm\dD": ((4,), None),
    r"(Zero|Reflection|Replication|Circular)?Pad\dD": ((1,), None),
    r"ConstantPad\dD": ((1, 0.5), None),
    r"Dropout\dD": ((), None),
    "BatchNorm": ((4,), "plane"),
    "LayerNorm|RMSNorm": ((4,), "line"),
    "GroupNorm": ((2, 4), "plane"),
    "LocalResponseNorm|Maxout|ChannelShuffle|PixelShuffle|PixelUnshuffle|Unfold": ((2,), "plane"),
    "Upsampl.*": (([9, 8],), "plane"),
    "Unflatten": ((1, [2, 2]), "line"),
    "Linear": ((4, 3), "line"),
    "Bilinear": ((4, 4, 3), "x y"),
    "Embedding": ((4, 3), "ids"),
    "LSTM|GRU|SimpleRNN": ((4, 3), "line"),
    "(LSTM|GRU|SimpleRNN)Cell": ((4, 3), "x"),
    "RNN": (lambda: [nn.GRUCell(4, 3)], "line"),
    "BiRNN": (lambda: [nn.LSTMCell(4, 3), nn.LSTMCell(4, 3)], "line"),
    "MultiHeadAttention": ((4, 2), "line"),
    "TransformerEncoderLayer": ((4, 2, 8), "line"),
    "TransformerDecoderLayer": ((4, 2, 8), "line line"),
    "TransformerEncoder": (lambda: [nn.TransformerEncoderLayer(4, 2, 8), 1], "line"),
    "TransformerDecoder": (lambda: [nn.TransformerDecoderLayer(4, 2, 8), 1], "line line"),
    "Transformer": ((4, 2, 1, 1, 8), "line line"),
    "CosineSimilarity|PairwiseDistance|(L1|MSE)Loss": ((), "x y"),
    "(MultiLabelSoftMargin|PoissonNLL)Loss": ((), "x chance"),
    "(CrossEntropy|MultiMargin)Loss": ((), "x label"),
    "(HingeEmbedding|SoftMargin)Loss": ((), "x sign"),
    "MarginRankingLoss": ((), "x y sign"),
    "CosineEmbeddingLoss": ((), "x y label"),
    "GaussianNLLLoss": ((), "x y chance"),
    "TripletMargin.*": ((), "x y z"),
    "Softmax2D": ((), "plane"),
    ".*": ((), "line"),
}
CONTAINERS = "Layer|Module.*|Layer(List|Dict)|Parameter.*|Sequential|RNNCellBase"
# paddle2onnx converts none of these either.
LEFT_OUT = (
    "(BCE|BCEWithLogits|CTC|HSigmoid|KLDiv|MultiLabelMargin|NLL|RNNT|SmoothL1)Loss|Fold|Fractional.*|"
    "AdaptiveLogSoftmaxWithLoss|LPPool.*|MaxUn[pP]ool.*|SpectralNorm|SyncBatchNorm"
)


class Everything(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers, self.inputs, self.owners, seen = nn.LayerDict(), {}, [], set()
        for name in sorted(nn.__all__):
            kind = getattr(nn, name)
            is_layer = inspect.isclass(kind) and issubclass(kind, nn.Layer) and kind not in seen
            if not is_layer or re.fullmatch(f"{CONTAINERS}|{LEFT_OUT}", name):
                continue
            seen.add(kind)
            arguments, inputs = next(each for key, each in LAYERS.items() if re.fullmatch(key, name))
            self.layers[name] = kind(*(arguments() if callable(arguments) else arguments))
            self.inputs[name] = (
                inputs or ["line", "plane", "volume"][int(re.search(r"\d", name)[0]) - 1]
            ).split()

    def forward(self, given):
        results, self.owners = [], []
        for name, layer in self.layers.items():
            made = paddle.utils.flatten(layer(*[given[key] for key in self.inputs[name]]))
            results += [each * 2 for each in made]  # Some layers give back their input.
            self.owners += [name] * len(made)
        return results


def sample(rows):
    random = np.random.default_rng(rows)
    arrays = {name: random.normal(size=(rows, *shape)).astype("f") for name, shape in SHAPES.items()}
    arrays |= {"chance": random.uniform(0.1, 0.9, (rows, 4)).astype("f"), "sign": np.sign(arrays["sign"])}
    return arrays | {"ids": random.integers(0, 4, (rows, 4)), "label": random.integers(0, 2, rows)}


folder = Path(sys.argv[1])
paddle.seed(0)
model = Everything()
for parameter in model.parameters():
    parameter.set_value(parameter + paddle.uniform(parameter.shape, min=0, max=0.2))
model.eval()
specs = {name: InputSpec([None, *each.shape[1:]], each.dtype.name, name) for name, each in sample(1).items()}
arrays = {}
for rows in (2, 3):
    results = model({name: paddle.to_tensor(each) for name, each in sample(rows).items()})
    arrays |= {f"{rows} in {name}": each for name, each in sample(rows).items()}
    arrays |= {f"{rows} out {model.owners[at]} {at}": each.numpy() for at, each in enumerate(results)}
np.savez(folder / "layers.npz", **arrays)
paddle.jit.save(paddle.jit.to_static(model, [specs], full_graph=True), str(folder / "layers"))
