"""Stock decoders with seeded weights and a cache, exported with the inputs and outputs that Optimum gives.

`python -m tests.support.decoders FOLDER` exports them for a machine that has no PyTorch or transformers.
"""

import logging
import sys
import warnings
from pathlib import Path

from filelock import FileLock

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_SMALL |= {"vocab_size": 100, "num_key_value_heads": 2, "initializer_range": 0.2}
_SMALL |= {"bos_token_id": None, "eos_token_id": None}
_GPT2 = {"vocab_size": 100, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 200}
DECODERS = {
    "llama": ("LlamaForCausalLM", _SMALL),
    "llama, eager attention": ("LlamaForCausalLM", _SMALL | {"attn_implementation": "eager"}),
    "llama, narrow heads": ("LlamaForCausalLM", _SMALL | {"hidden_size": 16}),
    "qwen3": ("Qwen3ForCausalLM", _SMALL | {"head_dim": 16}),
    "gpt2": (
        "GPT2LMHeadModel",
        _GPT2 | {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None},
    ),
    "mistral, a window": ("MistralForCausalLM", _SMALL | {"sliding_window": 6}),
}


def build(name):
    """The PyTorch model, which has the same weights each time."""
    import torch
    import transformers

    kind, settings = getattr(transformers, DECODERS[name][0]), DECODERS[name][1]
    torch.manual_seed(0)
    return kind(kind.config_class(**settings)).eval()


def export(name, path, *, dynamo=False, half=False):
    import torch
    import transformers

    model = build(name).half() if half else build(name)

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, past):
            cache = transformers.DynamicCache()
            for index in range(2):
                cache.update(*past[2 * index : 2 * index + 2], index)
                cache.layers[index].keys, cache.layers[index].values = past[2 * index : 2 * index + 2]
            logits = self.model(
                ids, attention_mask=mask, position_ids=positions, past_key_values=cache
            ).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    slots = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    with torch.no_grad():
        shape = model(torch.ones((2, 3), dtype=torch.int64)).past_key_values.layers[0].keys.shape
    ones = [torch.ones((2, width), dtype=torch.int64) for width in (4, 7, 4)]
    past = [torch.zeros(shape, dtype=model.dtype) for _ in slots]
    axes = {"input_ids": "new", "attention_mask": "total", "position_ids": "new"}
    axes = {name: {0: "batch", 1: length} for name, length in axes.items()}
    axes |= {f"past_key_values.{slot}": {0: "batch", 2: "past"} for slot in slots}
    names = {"input_names": list(axes), "output_names": ["logits", *(f"present.{slot}" for slot in slots)]}
    if dynamo:
        free = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]
        options = {"dynamic_shapes": (*free[:3], free[3:]), "verbose": False}
    else:
        axes |= {"logits": axes["input_ids"]} | {
            f"present.{slot}": {0: "batch", 2: "total"} for slot in slots
        }
        options = {"dynamic_axes": axes, "opset_version": 18}
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(Flat().eval(), (*ones, past), path, dynamo=dynamo, **names, **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def export_once(folder, name, **options):
    path = folder / ", ".join([name, *sorted(options)]) / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        return path if path.exists() else export(name, path, **options)


def export_all(folder):
    """Those that the default tests use."""
    for name in DECODERS:
        export_once(folder, name)
    export_once(folder, "llama", half=True)


if __name__ == "__main__":
    export_all(Path(sys.argv[1]))
