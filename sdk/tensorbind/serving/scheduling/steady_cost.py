"""Whether the shapes of a model's inputs bound the time of a run, whatever values they hold."""

import onnx

from tensorbind.graph import operators as family
from tensorbind.graph.reading import required_inputs
from tensorbind.graph.walking import names, operator_name

# Their work follows from the shapes of their operands. An operator that is not listed counts as unsteady.
_STEADY = (
    family.ELEMENTWISE
    | family.WINDOWS
    | family.LAYER_NORMS
    | names(
        """ArgMax ArgMin BatchNormalization CastLike Concat Constant ConvTranspose CumSum DepthToSpace
        DequantizeLinear Dropout DynamicQuantizeLinear Einsum Flatten Gather GatherElements GatherND Gemm
        GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization Hardmax InstanceNormalization LRN
        LogSoftmax LpNormalization MatMul MatMulInteger QLinearMatMul QuantizeLinear ScatterElements ScatterND
        Shape Size Softmax SpaceToDepth Transpose Trilu"""
    )
    | names(
        """ArrayFeatureExtractor Binarizer CategoryMapper FeatureVectorizer Imputer LabelEncoder
        LinearClassifier LinearRegressor Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler
        TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap""",
        family.ML,
    )
)
# Their work also follows from the values of these operands.
_SIZED_BY = (
    dict.fromkeys(names("ConstantOfShape Range"), slice(None))
    | dict.fromkeys(family.RECURRENT, slice(4, 5))
    | dict.fromkeys(
        family.REDUCTIONS | names("Expand OneHot Pad Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze"),
        slice(1, None),
    )
)


def has_steady_cost(model: onnx.ModelProto | None) -> bool:
    if model is None or any(not spec.is_bindable for spec in required_inputs(model)):
        return False  # A string's shape does not tell its length.
    # Before IR 4 every constant had to be listed as an input, and none could be overridden.
    from_values = {
        each.name for each in (model.graph.input if model.ir_version >= 4 else required_inputs(model))
    }
    for node in model.graph.node:
        op = operator_name(node)
        if op not in _STEADY and (
            op not in _SIZED_BY or not from_values.isdisjoint(node.input[_SIZED_BY[op]])
        ):
            return False
        if op not in ("Shape", "Size") and not from_values.isdisjoint(node.input):
            from_values.update(filter(None, node.output))
    return True
