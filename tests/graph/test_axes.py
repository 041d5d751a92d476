"""Each rule for an axis that an operator leaves alone, checked against onnxruntime's kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorbind as tb
from tensorbind.graph.analysis import axes
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.walking import operator_name
from tensorbind.runtime.environment import release
from tensorbind.runtime.plain import plain_session
from tests.support.operator_cases import feeds_of, operator_cases

RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def u8(*shape):
    return RANDOM.integers(0, 200, shape).astype(np.uint8)


def case(op, *operands, results=1, opset=21, **attributes):
    """A model of one node. A list is a constant, and an array is an input."""
    domain, _, op = op.rpartition(".")
    names = ["" if value is None else f"in{at}" for at, value in enumerate(operands)]
    feeds = {
        name: value for name, value in zip(names, operands, strict=True) if isinstance(value, np.ndarray)
    }
    stored = [
        numpy_helper.from_array(v[0], n) for n, v in zip(names, operands, strict=True) if type(v) is list
    ]
    node = helper.make_node(op, names, [f"out{at}" for at in range(results)], domain=domain, **attributes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    graph = helper.make_graph(
        [node], op, inputs, list(map(helper.make_empty_tensor_value_info, node.output)), stored
    )
    versions = {"": opset, "ai.onnx.ml": 3, "com.microsoft": 1}
    opsets = [helper.make_opsetid(*each) for each in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def resizes():
    for rank in range(2, 6):
        for mode in "nearest", "linear", "cubic":
            for scaled in range(1, rank), range(2, rank), [rank - 1]:
                scales = np.float32([1 + (axis in scaled) for axis in range(rank)])
                for antialias in 0, 1:
                    yield case("Resize", f(*[3] * rank), None, [scales], mode=mode, antialias=antialias)


def further_cases():
    """What ONNX's cases lack: other domains, and rows for operators that they try with one."""
    ms, ml, scale = "com.microsoft.", "ai.onnx.ml.", ([np.float32(0.1)], [np.uint8(9)])
    ids, mask = RANDOM.integers(0, 5, (3, 4), np.int32), np.int32([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
    tree = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0] * 3}
    tree |= {"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_values": [0.0] * 3}
    tree |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [0.2, 0.9]}
    labels = {"classlabels_ints": [0, 1]}
    yield from resizes()
    yield case("Upsample", f(3, 2, 2, 2), [np.float32([1, 1, 2, 2])], mode="linear", opset=9)
    for op in "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool":
        yield case(op, f(3, 2, 4, 4))
    yield case("ConvTranspose", f(3, 2, 4), [f(2, 2, 2)])
    yield case("Conv", f(3, 2, 4, 4), [f(2, 2, 1, 3)])
    yield case("ConvInteger", u8(3, 2, 4), [u8(2, 2, 2)])
    yield case("QLinearConv", u8(3, 2, 4), *scale, [u8(2, 2, 2)], *scale, [np.float32(9)], [np.uint8(0)])
    for op in "AveragePool", "LpPool", "MaxPool":
        yield case(op, f(3, 2, 4, 4), kernel_shape=[1, 2])
    yield case("DepthToSpace", f(3, 4, 2, 2), blocksize=2)
    yield case("SpaceToDepth", f(3, 1, 2, 2), blocksize=2)
    yield case("GridSample", f(3, 1, 3, 3), f(3, 2, 2, 2))
    yield case("STFT", f(3, 16, 1), [np.int64(4)], [f(8)])
    yield case("Softmax", f(3, 3, 3), axis=1, opset=11)
    yield case("Pad", f(3, 3), [np.int64([0, 1, 0, 2])], mode="reflect")
    yield case("CumSum", f(3, 4), [np.int64(1)])
    yield case("DequantizeLinear", u8(3, 4), [f(4)], [u8(4)])
    yield case("QuantizeLinear", f(3, 4), [np.abs(f(4))], [u8(4)])
    for flags in {}, {"transA": 1}, {"transB": 1}:
        yield case("Gemm", f(3, 3), f(3, 3), f(3, 3), **flags)
    yield case("GatherND", f(3, 5, 2), ids.astype(np.int64)[..., None], batch_dims=1)
    yield case("LRN", f(3, 4, 2, 2), size=3)
    yield case("ReverseSequence", f(4, 3, 2), np.int64([4, 1, 2]))
    yield case("Tile", f(3, 3), [np.int64([1, 2])])
    yield case("ScatterElements", f(3, 5), ids[:, :1].copy(), f(3, 1), axis=1)
    yield case("SimplifiedLayerNormalization", f(3, 2, 4), [f(4)], opset=17)
    for op, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        weights = [f(2, 2 * gates, 4)], [f(2, 2 * gates, 2)]
        lengths = np.int32([5, 2, 3])
        yield case(
            op,
            f(5, 3, 4),
            *weights,
            None,
            lengths,
            f(2, 3, 2),
            results=2,
            hidden_size=2,
            direction="bidirectional",
        )
    for op in "Gelu", "FastGelu", "QuickGelu":
        yield case(ms + op, f(3, 4))
    yield case(ms + "BiasGelu", f(3, 4), [f(4)])
    for op in "QLinearAdd", "QLinearMul":
        yield case(ms + op, u8(3, 4), *scale, u8(3, 4), *scale, *scale)
    for op in "QLinearLeakyRelu", "QLinearSigmoid":
        yield case(ms + op, u8(3, 4), *scale, *scale)
    for op in "SkipLayerNormalization", "SkipSimplifiedLayerNormalization":
        yield case(ms + op, f(3, 2, 4), f(3, 2, 4), [f(4)])
    for level in 0, 4:
        sizes = {"K": 32, "N": 4, "bits": 4, "block_size": 32, "accuracy_level": level}
        yield case(ms + "MatMulNBits", f(3, 2, 32), [u8(4, 1, 16)], [f(4)], **sizes)
    yield case(ms + "Attention", f(3, 4, 4), [f(4, 12)], [f(12)], mask, num_heads=2)
    yield case(ms + "MultiHeadAttention", f(3, 4, 4), f(3, 4, 4), f(3, 4, 4), None, mask, num_heads=2)
    for new, ends in (1, [3, 0, 2]), (3, [2, 2, 2]):
        operands = f(3, new, 16), f(3, new, 8), f(3, new, 8), f(3, 1, 4, 8), f(3, 1, 4, 8), np.int32(ends)
        total = [np.int32(max(ends) + 1)]
        yield case(ms + "GroupQueryAttention", *operands, total, results=3, num_heads=2, kv_num_heads=1)
    tables = [f(5, 4)], [f(4, 4)], [f(2, 4)], [f(4)], [f(4)]
    yield case(ms + "EmbedLayerNormalization", ids, mask, *tables, mask, results=2)
    yield case(ml + "CategoryMapper", ids.astype(np.int64), cats_int64s=[1, 2], cats_strings=["a", "b"])
    yield case(ml + "OneHotEncoder", ids.astype(np.int64), cats_int64s=[0, 1, 2, 3, 4])
    yield case(ml + "Imputer", f(3, 2), imputed_value_floats=[1.0, 2.0], replaced_value_float=np.nan)
    yield case(ml + "Scaler", f(3, 2), offset=[1.0, 2.0], scale=[3.0, 4.0])
    yield case(ml + "Normalizer", f(3, 2), norm="L2")
    yield case(ml + "FeatureVectorizer", f(3, 2), f(3, 1), inputdimensions=[2, 1])
    yield case(ml + "LinearRegressor", f(3, 2), coefficients=[1.0, 2.0], intercepts=[1.0])
    yield case(ml + "SVMRegressor", f(3, 2), coefficients=[1.0, 2.0], rho=[1.0], kernel_params=[0.0] * 3)
    weights = {"coefficients": [1.0, 2.0, 3.0, 4.0], "results": 2}
    yield case(ml + "LinearClassifier", f(3, 2), intercepts=[0.0, 1.0], **weights, **labels)
    yield case(ml + "SVMClassifier", f(3, 2), rho=[0.0], kernel_params=[0.0] * 3, **weights, **labels)
    yield case(
        ml + "TreeEnsembleRegressor",
        f(3, 2),
        n_targets=1,
        **tree,
        **{f"target_{k}": v for k, v in leaves.items()},
    )
    classes = {f"class_{key}": value for key, value in leaves.items()}
    yield case(
        ml + "TreeEnsembleClassifier", f(3, 2), results=2, classlabels_int64s=[0, 1], **tree, **classes
    )


def standard_cases():
    """Those of one node, with a few integers as constants, since they are settings such as axes."""
    for each in operator_cases():
        feeds = feeds_of(each)
        if len(each.model.graph.node) == 1 and all(isinstance(value, np.ndarray) for value in feeds.values()):
            model = onnx.load_model_from_string(each.model.SerializeToString())
            for value in list(model.graph.input)[1:]:
                if feeds[value.name].ndim <= 1 and feeds[value.name].dtype == np.int64:
                    model.graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
                    model.graph.input.remove(value)
            yield model, feeds


def changes(part):
    """Other values for one index of an operand."""
    if not part.size:
        return []
    if part.dtype.kind == "f":
        return [np.nan, np.inf, -np.inf]
    return [1, 0] if part.dtype.kind in "iub" else [part.flat[-1]] * 2


def faults_of(model, feeds, checked):
    """How the kernel breaks the rule. Adds the operator to `checked` if it had an axis to try."""
    (node,), shapes = model.graph.node, GraphShapes(model)
    try:
        session = plain_session(tb.Config(model, threads=1))
        expected = session.run(None, feeds)
    except Exception:
        return
    for number, (name, result) in enumerate(zip(filter(None, node.output), expected, strict=True)):
        if not isinstance(result, np.ndarray):
            continue
        found = shapes.dims.get(name)
        sizes = zip(found or (), np.shape(result), strict=False)
        if found is not None and (
            len(found) != result.ndim or any(type(a) is int and a != b for a, b in sizes)
        ):
            yield f"shape {found}, not {result.shape}"
        maps = axes.passing_axes(shapes, node, list(node.output).index(name)) or []
        for axis in {target for each in maps for target in each.values() if result.shape[target] > 1}:
            along = {
                n: a for n, each in zip(node.input, maps, strict=True) for a in each if n and each[a] == axis
            }
            along = {n: a for n, a in along.items() if shapes.dims[n][a] != 1}
            if not along or any(
                n not in feeds or feeds[n].shape[a] != result.shape[axis] for n, a in along.items()
            ):
                continue
            order = np.roll(np.arange(result.shape[axis]), 1)
            trials = [
                ({n: feeds[n].take(order, a) for n, a in along.items()}, result.take(order, axis), None)
            ]
            for operand, own in along.items():
                for value in changes(feeds[operand]):
                    changed = feeds[operand].copy()
                    np.moveaxis(changed, own, 0)[1] = value
                    trials.append(({operand: changed}, result, 1))
            for changed, wanted, skipped in trials:
                try:
                    got = session.run(None, feeds | changed)[number]
                except Exception:  # A division by zero, say.
                    continue
                checked.add(operator_name(node))
                got, wanted = (
                    np.delete(each, [] if skipped is None else skipped, axis) for each in (got, wanted)
                )
                is_float = got.dtype.kind == "f"
                if not (
                    np.allclose(got, wanted, 2e-3, 1e-5, True) if is_float else np.array_equal(got, wanted)
                ):
                    yield f"axis {axis} of {name}, with {'one index changed' if skipped else 'rolled'}"


@pytest.mark.timeout(900)
@pytest.mark.skipif(release() < (1, 32), reason="Older releases do not load the newest cases.")
def test_an_index_of_a_passing_axis_reaches_no_other_whatever_it_holds():
    checked, faults = set(), []
    for model, feeds in [*standard_cases(), *further_cases()]:
        faults += [(model.graph.name, fault) for fault in faults_of(model, feeds, checked)]
    assert faults == []
    assert " ".join(sorted(axes._RULES.keys() - checked)) == ""


def test_the_check_sees_a_kernel_that_reads_with_weight_zero(monkeypatch):
    monkeypatch.setitem(axes._RULES, "Resize", lambda node: [{0: 0}])
    model, feeds = case("Resize", f(3, 1, 4), None, [np.float32([1, 1, 2])], mode="linear")
    assert "axis 0 of out0, with one index changed" in list(faults_of(model, feeds, set()))
