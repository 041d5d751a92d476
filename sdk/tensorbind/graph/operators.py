"""Families of operators, as `operator_name` spells them."""

from onnx import TensorProto

from tensorbind.graph.walking import names

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}

COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
PREDICATES = COMPARISONS | names("IsInf IsNaN RegexFullMatch")
# Each element of the result comes from one element of each operand, after broadcasting.
ELEMENTWISE = (
    PREDICATES
    | names(
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
        Cast Ceil Celu Clip Cos Cosh Div Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Log
        Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
    )
    | names("BiasGelu FastGelu Gelu QuickGelu", MICROSOFT)
)
# These keep the elements in their order, under another shape.
RESHAPING = names("Flatten Reshape Squeeze Unsqueeze")
REDUCTIONS = names(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
RECURRENT = names("GRU LSTM RNN")
WINDOWS = names("AveragePool Conv ConvInteger LpPool MaxPool QLinearConv")
SKIP_NORMS = names("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
LAYER_NORMS = names("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
# Elementwise too, with a scale and a zero point after each operand.
QUANTIZED_ELEMENTWISE = names("QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid", MICROSOFT)
# The size of their result depends on the values of their operands.
SIZED_BY_DATA = names("Compress If Loop NonMaxSuppression NonZero Scan StringNormalizer Unique")
