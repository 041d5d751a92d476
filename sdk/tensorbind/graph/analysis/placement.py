"""Where onnxruntime's CUDA provider keeps each value of a graph: on the host or on the device."""

from functools import cache

import onnx

from tensorbind.graph.facts import INDEX_TYPES
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.walking import all_nodes, names, operator_name, opset_of

# The inputs that a CUDA kernel reads in host memory, from the provider's kernel definitions.
_READ_ON_HOST: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        names(
            "CumSum Expand ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin "
            "ReduceProd ReduceSum ReduceSumSquare Reshape Split Squeeze Tile TopK Trilu Unsqueeze Upsample"
        ),
        (1,),
    ),
    "ConstantOfShape": (0,),
    "Dropout": (1, 2),
    "MatMulInteger": (2, 3),
    "OneHot": (1, 2),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "com.microsoft.Attention": (6,),
    "com.microsoft.GroupQueryAttention": (6,),
    "com.microsoft.MultiHeadAttention": (8,),
}
_READS_ONLY_SIZES = {"Shape", "Size"}
# onnxruntime moves a node to the CPU only if each of its constants has at most this many elements.
_SMALL_CONSTANT = 100

# What the kernel registry of onnxruntime-gpu 1.32 has for the CPU and not for CUDA. The registry cannot be
# asked at run time: without the CUDA libraries, asking crashes the process.
_NO_KERNEL = (
    names(
        """Acos Acosh AffineGrid Asin Asinh Atan Atanh BitCast BlackmanWindow Celu Col2Im ConvInteger Cosh
        CumProd DFT Det DynamicQuantizeLinear GlobalLpPool HammingWindow HannWindow Hardmax LpPool MaxRoiPool
        MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Multinomial Optional OptionalGetElement
        OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch STFT Scale Sinh SplitToSequence
        StringConcat StringNormalizer StringSplit Tan TfIdfVectorizer Unique"""
    )
    | names(
        """ArrayFeatureExtractor Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer
        Imputer LinearClassifier LinearRegressor Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler
        TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap""",
        "ai.onnx.ml",
    )
    | names(
        """AttnLSTM BifurcationDetector CDist CropAndResize DynamicQuantizeLSTM
        DynamicQuantizeMatMul ExpandDims FusedGemm GatherND MatMulFpQ4 MatMulInteger16 MatMulIntegerToFloat
        MaxpoolWithMask MurmurHash3 NhwcMaxPool Pad QEmbedLayerNormalization QGemm QLinearAdd
        QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul
        QLinearSigmoid QLinearSoftmax QLinearWhere Range SparseToDenseMatMul Tokenizer Unique
        WordConvEmbedding""",
        "com.microsoft",
    )
)
_NO_KERNEL_IN_OPSETS = {
    **dict.fromkeys(
        ("Dropout", "Elu", "EyeLike", "InstanceNormalization", "MaxPool", "Selu", "ThresholdedRelu"),
        range(22, 1000),
    ),
    "OneHot": range(9, 11),
    "Sign": range(9, 13),
}
_NO_FLOAT32_KERNEL = names("GroupQueryAttention", "com.microsoft")


def without_cuda_kernel(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that would be left to the CPU. It is an estimate, for a machine with no GPU to ask."""
    opset, types = opset_of(model), cache(lambda: GraphShapes(model).types)
    return [
        node
        for node in all_nodes(model)
        if (name := operator_name(node)) in _NO_KERNEL
        or opset in _NO_KERNEL_IN_OPSETS.get(name, ())
        or (name in _NO_FLOAT32_KERNEL and types().get(node.input[0]) == onnx.TensorProto.FLOAT)
    ]


def host_operands(node: onnx.NodeProto) -> list[str]:
    """The values that the node's CUDA kernel reads on the host, such as a Reshape's target."""
    return [node.input[i] for i in _READ_ON_HOST.get(operator_name(node), ()) if i < len(node.input)]


def device_operands(node: onnx.NodeProto) -> dict[int, str]:
    """By position, the values that the node's CUDA kernel reads on the device."""
    if node.op_type in _READS_ONLY_SIZES:
        return {}
    on_host = _READ_ON_HOST.get(operator_name(node), ())
    return {i: name for i, name in enumerate(node.input) if name and i not in on_host}


class Placement:
    """The flow of values through a graph with no subgraphs or functions, whose nodes are in order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.shapes = GraphShapes(model)
        self.constants = {tensor.name for tensor in graph.initializer}
        self.inputs = {value.name for value in graph.input} - self.constants
        self.from_data = set(self.inputs)
        """What depends on the inputs' values, and not only on their shapes."""
        for node in graph.node:
            if all(name in self.constants for name in node.input if name):
                self.constants.update(node.output)
            elif node.op_type not in _READS_ONLY_SIZES and not self.from_data.isdisjoint(node.input):
                self.from_data.update(filter(None, node.output))

        needed = _sources(graph, {name for node in graph.node for name in host_operands(node)})
        self.on_host: set[str] = set()
        """The results of arithmetic on shapes, which is best done on the CPU."""
        for node in graph.node:
            if self._computes_on_host(node, needed):
                self.on_host.update(filter(None, node.output))
        self.unread_inputs = self.inputs - _sources(graph, {value.name for value in graph.output})
        """The inputs whose values cannot change an output."""

    def _computes_on_host(self, node: onnx.NodeProto, needed: set[str]) -> bool:
        if node.output[0] in self.constants:
            return False
        if node.op_type in _READS_ONLY_SIZES:
            return True
        operands = [name for name in node.input if name and not self._is_small_constant(name)]
        if not needed.isdisjoint(node.output):
            has_size = not self.on_host.isdisjoint(operands)
            return has_size and all(name in self.on_host or name in self.inputs for name in operands)
        is_index = self.shapes.types.get(node.output[0]) in INDEX_TYPES
        return is_index and self.on_host.issuperset(operands) and self.on_host.isdisjoint(host_operands(node))

    def _is_small_constant(self, name: str) -> bool:
        return name in self.constants and (self.shapes.count(name) or 0) <= _SMALL_CONSTANT


def _sources(graph: onnx.GraphProto, values: set[str]) -> set[str]:
    """`values`, and every value whose elements they are computed from."""
    found = values - {""}
    for node in reversed(graph.node):
        if node.op_type not in _READS_ONLY_SIZES and not found.isdisjoint(node.output):
            found.update(filter(None, node.input))
    return found
