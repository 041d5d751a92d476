import numpy as np
import onnx
import pytest

from tensorbind.errors import ModelError
from tensorbind.graph.passes.convolution import Convolution
from tensorbind.graph.rewriting import portable_passes
from tensorbind.graph.sampling import first_mismatch
from tensorbind.tools.rewrite import rewrite
from tests.passes.models import assert_equivalent, build

SCALED = "c = Conv(x, w1) y = Mul(c, each)"


PASSES = portable_passes()


def nudge_the_weights(graph):
    for each in Convolution.find(graph, "Conv"):
        node = each.node
        graph.replace([node], [each.rebuilt(node.input[0], each.weights * 1.01, each.bias, node.output[0])])


def break_the_graph(graph):
    node = next(graph.find("Conv"))
    graph.replace([node], [onnx.helper.make_node("Nonsense", node.input, node.output)])


def refuse_empty_batches(graph):
    node, add = next(graph.find("Mul")), graph.builder()
    add(
        "Mul",
        add("Add", node.input[0], add("Mul", add("Gather", node.input[0], 0), np.float32(0))),
        node.input[1],
        name="y",
    )
    graph.replace([node], add.nodes)


def test_the_original_is_untouched_and_the_changes_are_counted():
    model = build(SCALED)
    before = model.SerializeToString()
    result = rewrite(model)
    assert (result.applied, result.rejected) == ({"fold_output_scales": 1}, {})
    assert model.SerializeToString() == before
    assert_equivalent(model, result.model)


def test_a_model_with_nothing_to_rewrite_comes_back_as_it_is():
    model = build("y = Relu(x)")
    assert rewrite(model).model is model


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        (nudge_the_weights, "is off by"),
        (break_the_graph, "fails"),
        (refuse_empty_batches, "fails"),
        (lambda graph: 1 / 0, "raised"),
    ],
)
def test_a_faulty_rewrite_is_left_out_and_the_others_are_kept(faulty, reason):
    model = build(SCALED)
    result = rewrite(model, rewrites={"faulty": faulty, **PASSES})
    assert list(result.applied) == ["fold_output_scales"]
    assert reason in result.rejected["faulty"]
    assert_equivalent(model, result.model)


def test_a_fault_that_the_outputs_hide_is_found_inside():
    model = build("c = Conv(x, w1) y = Sign(c)")
    assert "'c' is off by" in rewrite(model, rewrites={"faulty": nudge_the_weights}).rejected["faulty"]


@pytest.mark.parametrize(
    "rest", ["y = RandomNormalLike(m)", "i = NonZero(m) j = Gather(x, i) y = Reshape(j, s)"]
)
def test_the_rest_of_the_model_need_not_run(rest):
    model = build(
        f"s = Constant <value = int64[4] {{1, 4, 5, 7}}> () r = Reshape(x, s) c = Conv(r, w1) m "
        f"= Mul(c, each) {rest}"
    )
    assert rewrite(model).applied == {"fold_output_scales": 1}


def test_a_rewrite_that_cannot_be_checked_is_left_out():
    model = build(
        "r = Reshape(x, s) a = Add(r, three) c = Clip(a, least, six) y = Div(c, six)",
        inputs="float[n] x, int64[k] s",
    )
    constants = {"three": 3, "least": 0, "six": 6}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(v), k) for k, v in constants.items()
    )
    assert "cannot be checked" in rewrite(model).rejected["fuse_hard_swish"]


def test_samples_check_the_whole_model_too():
    model, sample = (
        build(SCALED),
        {"x": np.random.default_rng(0).normal(size=(1, 4, 5, 5)).astype(np.float32)},
    )
    assert rewrite(model, [sample]).applied
    assert "is off by" in rewrite(model, [sample], tolerance=-1).rejected["fold_output_scales"]


def test_external_weights_are_refused(tmp_path):
    onnx.save(build(SCALED), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(ModelError, match=r"onnx\.load"):
        rewrite(onnx.load(tmp_path / "model.onnx", load_external_data=False))


@pytest.mark.parametrize(
    ("found", "problem"),
    [
        (np.float32([1, np.inf]), None),
        (np.float32([np.nan, np.inf]), "other infinite or NaN"),
        (np.float32([1, 5]), "other infinite"),
        (np.float64([1, np.inf]), "is float64"),
        (np.float32([[1, np.inf]]), "[1, 2], not"),
    ],
)
def test_differences_in_shape_type_and_special_values_count(found, problem):
    result = first_mismatch([{"y": np.float32([1, np.inf])}], [{"y": found}], 1e-4)
    assert result is None if problem is None else problem in result
