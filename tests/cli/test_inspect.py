import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorbind as tb
from tests.state.models import MERGED, RECURRENT
from tests.tools import zoo


def described(cli, model, *options):
    return cli("inspect", zoo.save("other.onnx", model), "--json", *options).json


def test_json_gives_names_types_shapes_and_size(cli):
    found = cli("inspect", "model.onnx", "--json").json
    sides = [[one[key] for key in ("name", "dtype", "shape")] for one in found["inputs"] + found["outputs"]]
    assert sides == [["x", "float32", ["batch", 4]], ["y", "float32", ["batch", 2]]]
    assert found["opsets"]["ai.onnx"] == 18
    assert (found["size_bytes"], found["parameters"]) == (Path("model.onnx").stat().st_size, 8)
    assert (found["operators"], found["suggested"], found["load_error"]) == ({"MatMul": 1}, {}, None)


def test_the_size_counts_external_weights(cli):
    model = zoo.linear(np.ones((64, 64), np.float32))
    zoo.save("big.onnx", model, save_as_external_data=True, location="big.data")
    assert cli("inspect", "big.onnx", "--json").json["size_bytes"] == Path("big.onnx").stat().st_size + 16384
    assert "1 external file" in cli("inspect", "big.onnx").out


@pytest.mark.parametrize(
    ("declared", "shape"), [("float", []), ("float[]", None), ("float[?, 3]", [None, 3])]
)
def test_a_scalar_differs_from_an_unknown_rank(cli, declared, shape):
    assert described(cli, zoo.identity(declared))["inputs"][0]["shape"] == shape


def test_an_input_with_a_stored_value_is_listed_apart(cli):
    model = zoo.linear()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 2]))
    found = described(cli, model)
    assert [[one["name"] for one in found[side]] for side in ("inputs", "overridable")] == [["x"], ["w"]]


def test_a_model_that_cannot_load_is_still_described(cli):
    model = zoo.linear()
    model.opset_import[0].version = 99
    result = cli("inspect", zoo.save("new.onnx", model), status=1)
    assert "[batch, 4]" in result.out
    assert "99" in result.err


@pytest.mark.parametrize(
    ("body", "opset", "cpu_nodes", "reason"),
    [
        ("y = Relu(x)", 18, [], None),
        ("y = Tan(x)", 18, ["y (Tan)"], "A replay of Tan is not known to be safe"),
        ("y = Elu(x)", 21, [], None),
        ("y = Elu(x)", 22, ["y (Elu)"], "compute on the CPU (Elu)"),
        ("i = NonZero(x) y = Cast<to = 1>(i)", 18, [], "NonZero depends on the data"),
        (
            "c = Cast<to = 9>(x) y = If(c) <then_branch = a () => (float[] t) { t = Acos(x) },"
            " else_branch = b () => (float[] e) { e = Neg(x) }>",
            18,
            ["t (Acos)"],
            "control flow (If)",
        ),
    ],
)
def test_without_a_gpu_the_outlook_is_estimated(cli, body, opset, cpu_nodes, reason):
    model = zoo.parse(f"(float[1] x) => (float[] y) {{ {body} }}", opset=opset)
    zoo.save("other.onnx", model)
    Path("far.toml").write_text('model = "other.onnx"\ndevice = "cuda:999"')
    cuda = cli("inspect", "far.toml", "--json", status=1).json["cuda"]
    assert (cuda["measured_on"], cuda["cpu_nodes"], cuda["graphs_apply"]) == (None, cpu_nodes, reason is None)
    assert (reason or "") in (cuda["graphs_reason"] or "")


def test_with_a_gpu_the_outlook_comes_from_loading_the_model(cli, cuda_device):
    cuda = cli("inspect", "model.onnx", "--json").json["cuda"]
    assert (cuda["measured_on"], cuda["cpu_nodes"], cuda["graphs_apply"]) == (cuda_device, [], True)


def printed_config(cli, model):
    text = cli("inspect", zoo.save("other.onnx", model)).out
    return tb.Config("other.onnx", **tomllib.loads(text.partition("in its Config file:")[2]))


def test_the_printed_ragged_setting_leaves_token_types_to_the_caller(cli):
    with tb.create_predictor(printed_config(cli, zoo.encoder())) as predictor:
        found = predictor.predict({"input_ids": [[2, 2], [3]], "token_type_ids": [[0, 1], [1]]})
    assert found["hidden"].tolist() == [2.5, 3.5, 4.5]


def pooled(mask, weights):
    text = f"""(float[b, t] x, int64[b, t] position_ids, float[b, t] {mask}) => (float[b, 1] y)
        <float one = {{1}}, int64[1] axis = {{1}}> {{
        w = {weights} seen = Mul(x, w) y = ReduceSum(seen, axis) }}"""
    return zoo.parse(text)


@pytest.mark.parametrize(
    ("mask", "weights", "more"),
    [
        ("x_mask", "Identity(x_mask)", {}),
        ("key_padding_mask", "Sub(one, key_padding_mask)", {"mask_values": [0, 1]}),
    ],
)
def test_a_trial_shows_which_way_a_mask_goes(cli, mask, weights, more):
    ragged = {"inputs": ["x", "position_ids"], "mask": mask} | more
    assert described(cli, pooled(mask, weights))["suggested"] == {"ragged": ragged}


def test_a_mask_that_is_not_for_padding_is_never_made_up(cli):
    assert described(cli, pooled("entity_mask", "Identity(entity_mask)"))["suggested"] == {}
    found = described(cli, pooled("mask", "Add(one, mask)"))
    assert (found["suggested"], list(found["not_suggested"])) == ({}, ["ragged"])
    assert "not suggested. In a trial, it changed the output 'y'" in cli("inspect", "other.onnx").out


def test_the_printed_state_setting_works(cli):
    with tb.create_predictor(printed_config(cli, zoo.decoder())) as predictor:
        assert [predictor.predict({"x": [[2.0]]})["y"].item() for _ in range(3)] == [2, 4, 6]


@pytest.mark.parametrize("model", [zoo.language_model().SerializeToString(), MERGED, RECURRENT], ids=range(3))
def test_auto_is_suggested_for_each_kind_of_state(cli, model):
    assert described(cli, onnx.load_from_string(model))["suggested"] == {"state": "auto"}


def test_state_that_is_the_only_output_is_suggested_as_a_pair(cli):
    assert printed_config(cli, zoo.recurrent(1)) == tb.Config("other.onnx", state={"hn": "h"})


def test_an_output_that_only_has_the_shape_of_an_input_is_no_state(cli):
    model = zoo.parse(
        "(float[1, 3, 8, 8] image, float[1] gain) => (float[1, 3, 8, 8] y) { y = Mul(image, gain) }"
    )
    found = described(cli, model)
    assert (found["suggested"], found["not_suggested"]) == ({}, {})


def test_state_that_fails_its_trial_is_not_suggested(cli):
    model = zoo.parse("""(float[1] x, float[1] state) => (float[1] y, float[1] new_state) {
        new_state = Add(state, x) noise = RandomUniformLike(x) y = Add(new_state, noise) }""")
    assert "changed the output 'y'" in described(cli, model)["not_suggested"]["state"]
