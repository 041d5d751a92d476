"""Stock transformers with seeded weights, as PyTorch's two exporters write them."""

import logging
import warnings

import numpy as np

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_WORDS = {"vocab_size": 100}
ARCHITECTURES = {
    "bert": ("BertModel", _SMALL | _WORDS),
    "bert, eager attention": ("BertModel", _SMALL | _WORDS | {"attn_implementation": "eager"}),
    "roberta": ("RobertaModel", _SMALL | _WORDS),
    "distilbert": ("DistilBertModel", _WORDS | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}),
    "gpt2": ("GPT2Model", _WORDS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "use_cache": False}),
    "t5": (
        "T5EncoderModel",
        _WORDS | {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4},
    ),
    "llama": ("LlamaModel", _SMALL | _WORDS | {"num_key_value_heads": 2, "use_cache": False}),
    "vit": ("ViTModel", _SMALL | {"image_size": 16, "patch_size": 8}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
}
# Each transformer with each exporter. The newer one cannot export T5.
EXPORTS = [
    (name, dynamo)
    for name in ARCHITECTURES
    if name != "resnet"
    for dynamo in (False, True)
    if (name, dynamo) != ("t5", True)
]


def feed_for(architecture, rng, rows, length):
    if architecture in ("vit", "resnet"):
        return {"pixel_values": rng.random((rows, 3, 16, 16), np.float32)}
    mask = np.arange(length) < rng.integers(2, length, (rows, 1))
    return {"input_ids": rng.integers(3, 100, (rows, length)), "attention_mask": mask.astype(np.int64)}


def export(architecture, path, *, dynamo):
    """Write the model to `path`. Its one output, `y`, is the last hidden state, or a classifier's logits."""
    import torch
    import transformers

    name, settings = ARCHITECTURES[architecture]
    kind = getattr(transformers, name)
    example = feed_for(architecture, np.random.default_rng(0), 2, 7)
    axes = {0: "batch"} if architecture in ("vit", "resnet") else {0: "batch", 1: "length"}

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = kind(kind.config_class(**settings))

        def forward(self, *inputs):
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    if dynamo:
        options = {"dynamic_shapes": (tuple(axes for _ in example),), "verbose": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(example, axes), "opset_version": 17}
    torch.manual_seed(0)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            arguments = tuple(map(torch.from_numpy, example.values()))
            names = {"input_names": list(example), "output_names": ["y"]}
            torch.onnx.export(Positional().eval(), arguments, path, dynamo=dynamo, **names, **options)
    finally:
        logging.disable(logging.NOTSET)
    return path
