import numpy as np
import onnx
import pytest

from tensorbind.errors import ModelError
from tensorbind.graph.passes.convolution import Convolution
from tensorbind.graph.rewriting import PASSES
from tensorbind.graph.verification import first_mismatch
from tensorbind.tools.rewrite import rewrite
from tests.rewrite.models import assert_equivalent, build, operators

SCALED = "c = Conv(x, w1) y = Mul(c, each)"


def nudge_the_weights(graph):
    for each in Convolution.find(graph, "Conv"):
        node = each.node
        graph.replace(
            [node], [each.rebuilt(graph, node.input[0], each.weights * 1.01, each.bias, node.output[0])]
        )
    return 1


def break_the_graph(graph):
    node = next(graph.find("Conv"))
    graph.replace([node], [onnx.helper.make_node("Nonsense", node.input, node.output)])
    return 1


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


@pytest.mark.parametrize(("faulty", "reason"), [(nudge_the_weights, "is off by"), (break_the_graph, "fails")])
def test_a_faulty_rewrite_is_left_out_and_the_others_are_kept(faulty, reason):
    model = build(SCALED)
    result = rewrite(model, rewrites={"faulty": faulty, **PASSES})
    assert list(result.applied) == ["fold_output_scales"]
    assert reason in result.rejected["faulty"]
    assert_equivalent(model, result.model)


def test_a_fault_that_the_outputs_hide_is_found_inside():
    model = build("c = Conv(x, w1) y = Sign(c)")
    assert "'c' is off by" in rewrite(model, rewrites={"faulty": nudge_the_weights}).rejected["faulty"]


def test_a_model_that_no_generated_input_suits_needs_samples():
    model = build(
        "s = Constant <value = int64[4] {1, 4, 5, 7}> () r = Reshape(x, s) c = Conv(r, w1) y = Mul(c, each)"
    )
    unverified = rewrite(model)
    assert unverified.model is model
    assert "give samples" in unverified.rejected["fold_output_scales"]
    assert operators(rewrite(model, [{"x": np.ones((1, 4, 7, 5), np.float32)}]).model) == "Reshape Conv"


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
