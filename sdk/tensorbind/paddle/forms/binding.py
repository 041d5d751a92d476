"""Gives an operation's inputs and attributes the names of its signature, whatever its format."""

from dataclasses import dataclass
from typing import Any

from tensorbind.paddle.forms.signatures import JSON, Signature
from tensorbind.paddle.program import schema
from tensorbind.paddle.program.model import Operation

# These say where an operation came from, how it is trained, or which of Paddle's kernels runs it.
_INERT = frozenset(
    """op_role op_role_var op_namescope op_device struct_name with_quant_attr stop_gradient persistable name
    out_threshold is_test place place_type force_cpu use_mkldnn use_onednn use_cudnn use_quantizer use_addto
    mkldnn_data_type onednn_data_type workspace_size_MB exhaustive_search fix_seed seed is_sparse grad_inplace
    is_distributed remote_prefetch trainer_id slot epmap table_names height_sections entry entry_config
    table_class inplace skip_quant""".split()  # noqa: SIM905
)
# Paddle's passes set these when they fuse operators, and old exports list them at rest.
_AT_REST: dict[str, Any] = {
    **dict.fromkeys(("fuse_relu", "fuse_brelu", "fuse_with_relu", "fuse_residual_connection"), False),
    **dict.fromkeys(("fuse_relu_before_depthwise_conv", "force_fp32_output"), False),
    **dict.fromkeys(("fuse_activation", "x_data_format", "y_data_format"), ""),
    **dict.fromkeys(("Scale_in", "Scale_out", "Scale_in_eltwise", "Scale_x", "Scale_y", "scale_x"), 1),
    **dict.fromkeys(("scale_y", "scale_out", "head_number"), 1),
    **{f"fused_{what}_{side}": [] for what in ("reshape", "transpose") for side in ("X", "Y", "Out")},
    "Scale_weights": 1,
    "fuse_alpha": 0,
    "fuse_beta": 0,
    "fuse_brelu_threshold": 6,
    "data_format": "AnyLayout",
}


@dataclass(frozen=True)
class Bound:
    tensors: dict[str, list[str]]
    """The variables of each argument that is given as tensors."""
    constants: dict[str, Any]
    outputs: list[list[str]]
    unknown: list[str]
    """The inputs and attributes that the signature does not have."""


def bind(operation: Operation, signature: Signature, suffix: str) -> Bound:
    slots, attributes = dict(operation.inputs), dict(operation.attributes)
    tensors, constants, position = {}, {}, 0
    for name, argument in signature.arguments.items():
        constants[name] = argument.default
        if not argument.exists_in(suffix):
            continue
        if suffix == JSON:
            stored, places = name, []
            if argument.is_input or (argument.slots is not None and name not in attributes):
                places, position = [str(position)], position + 1
        else:
            stored = str(argument.former)
            places = [*(argument.slots or ()), stored]
        if not argument.is_input and stored in attributes:
            value = attributes.pop(stored)
            constants[name] = _element(value) if name.endswith("dtype") else value
        if given := [names for place in places if (names := slots.pop(place, None))]:
            tensors[name] = given[0]
    unknown = [f"the input {slot}" for slot, names in slots.items() if names]
    unknown += [
        f"the attribute {name}={value!r:.80}"
        for name, value in attributes.items()
        if name not in _INERT and (name not in _AT_REST or value not in (_AT_REST[name], [_AT_REST[name]]))
    ]
    places = list(map(str, range(len(signature.outputs)))) if suffix == JSON else signature.outputs
    return Bound(tensors, constants, [operation.outputs.get(place, []) for place in places], unknown)


def _element(stored: Any) -> str | None:
    """None stands for the type of the input."""
    return None if stored == -1 or str(stored).startswith("Undefined") else schema.element_name(stored)
