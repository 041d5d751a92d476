"""Whether a graph's CUDA kernels may be recorded once and replayed.

A replay repeats the kernels with the arguments and addresses of the recording, and none of the host code
around them. So an operator is safe only if its host code depends on nothing but shapes and host inputs, never
waits for the device or reads from it, and leaves the recording no address of memory that it frees. The lists
below follow the source of the CUDA provider. A missing operator costs speed and never a wrong result.
"""

import onnx

from tensorbind.graph.analysis.placement import Placement, device_operands, host_operands
from tensorbind.graph.walking import all_nodes, names, operator_name

SAFE_OPERATORS = names(
    """Abs Add And ArgMax ArgMin Attention AveragePool BatchNormalization Cast CastLike Ceil Clip Concat
    Constant ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div Dropout Einsum
    Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity
    InstanceNormalization IsInf IsNaN LRN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul
    MatMulInteger Max MaxPool Min Mish Mod Mul Neg Not OneHot Or PRelu Pad Pow QuantizeLinear RMSNormalization
    Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign RotaryEmbedding Round ScatterElements ScatterND
    Selu Shape Shrink Sigmoid Sign SimplifiedLayerNormalization Sin Size Slice Softmax Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze
    Upsample Where Xor"""
) | names(
    """Attention BiasAdd BiasGelu BiasSoftmax BiasSplitGelu EmbedLayerNormalization FastGelu FusedMatMul Gelu
    GroupNorm GroupQueryAttention MatMulNBits MultiHeadAttention QuickGelu RotaryEmbedding SkipGroupNorm
    SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    "com.microsoft",
)
_KNOWN_CAUSES = (
    (names("If Loop Scan SequenceMap"), "The model has control flow ({}), which the host decides."),
    (
        names("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"),
        "A replay would repeat the random numbers of {}.",
    ),
    (
        names("Compress NonMaxSuppression NonZero Unique"),
        "The size of the result of {} depends on the data, and a replay would keep the first.",
    ),
)


def unsafe_operators(model: onnx.ModelProto) -> str | None:
    """Why an operator of the model, its subgraphs or its functions rules a capture out, if one does."""
    own = {f"{function.domain}.{function.name}" for function in model.functions}
    unsafe = {operator_name(node) for node in all_nodes(model)} - SAFE_OPERATORS - own
    for operators, cause in _KNOWN_CAUSES:
        if found := unsafe & operators:
            return cause.format(", ".join(sorted(found)))
    return f"A replay of {', '.join(sorted(unsafe)[:10])} is not known to be safe." if unsafe else None


def unsafe_flow(model: onnx.ModelProto, placement: Placement) -> str | None:
    """Why the way that values pass between safe operators rules a capture out, if it does."""
    graph = model.graph
    if both := sorted(placement.inputs.intersection(value.name for value in graph.output)):
        return f"Output {both[0]!r} is an input too."
    read_on_device = {
        name
        for node in graph.node
        if placement.on_host.isdisjoint(node.output)
        for name in device_operands(node).values()
    }
    for node in graph.node:
        training = node.input[2] if node.op_type == "Dropout" and len(node.input) > 2 else ""
        if training and (training in placement.inputs or placement.shapes.elements.get(training) != [False]):
            return "A replay would repeat the random numbers of Dropout in training mode."
        for name in placement.from_data.intersection(host_operands(node)) - placement.on_host:
            if name not in placement.inputs or name in read_on_device:
                return f"{node.op_type} reads {name!r} on the host, and that value is on the device."
    return None
