"""The passes by name, in their order. It imports none, since a load from the cache needs no `onnx`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

VERSION = 12
"""Raise this when a pass changes, so that cached models are rewritten."""


@dataclass(frozen=True)
class Entry:
    module: str
    needs: tuple[frozenset[str], ...]
    """The pass has nothing to do unless the model has an operator of each set."""
    devices: tuple[str, ...] = ("any", "cpu", "cuda")


def _entry(module: str, *needs: str, only: str | None = None) -> Entry:
    sets = tuple(frozenset(each.split()) for each in needs)
    return Entry(module, sets, tuple(only.split())) if only else Entry(module, sets)


_SCALING = "Add BatchNormalization Div Mul Sub"
IN_PLACE = "append_cache_in_place"
"""This pass changes the model's inputs, so it is applied apart from the others."""
PASSES = {
    IN_PLACE: _entry("cache", "Softmax", "Concat", only="cpu cuda"),
    "fuse_rotary": _entry("rotary", "Cos", "Neg", "Slice", only="cpu"),
    "cancel_reshapes": _entry("reshapes", "Reshape", "Transpose", "Softmax", only="cpu cuda"),
    "compute_only_what_is_read": _entry("narrowing", "Gather GatherND Slice", "Conv Gemm MatMul MatMulNBits"),
    "pool_before_dense": _entry("pooling", "ReduceMean ReduceSum", "MatMul"),
    "fuse_attention": _entry("attention", "Softmax", "MatMul", only="cpu cuda"),
    "fuse_hard_swish": _entry("swish", "Clip", "Conv"),  # Before its division is folded away.
    "fold_output_scales": _entry("affine", "Conv ConvTranspose", _SCALING),
    "pool_before_scaling": _entry("affine", "AveragePool GlobalAveragePool", _SCALING),
    "fold_input_scales": _entry("affine", "Conv", _SCALING),
    "merge_scales": _entry("affine", "AveragePool Conv GlobalAveragePool MaxPool", _SCALING),
    "zero_subnormal_weights": _entry("subnormals", "Conv", only="cpu"),
    "fold_gate_shortcuts": _entry("gates", "Conv", "HardSigmoid Sigmoid"),
    "flatten_wide_layers": _entry("linear", "MatMul", "Transpose"),
    "unfold_transposed_convolutions": _entry("upsampling", "ConvTranspose", only="any cpu"),
    "softmax_across_planes": _entry("softmax", "Softmax", "Conv", only="cpu"),
    "convolve_in_two_dimensions": _entry("planes", "Conv", only="cpu"),
    "loop_over_images": _entry("image_loop", "Conv", only="cpu"),
}


def worth_trying(names: Iterable[str], has: Callable[[str], bool], device: str) -> list[str]:
    """Those of `names` that may find something in a model, in their order. `has` tells of an operator."""
    chosen = set(names)
    return [
        name
        for name, entry in PASSES.items()
        if name in chosen and device in entry.devices and all(any(map(has, each)) for each in entry.needs)
    ]
