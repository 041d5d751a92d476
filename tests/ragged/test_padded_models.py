"""Packed sequences through padded models give what each sequence would get alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

import tensorbind as tb
from models.graph import Graph
from tests.ragged.padded import AXES, MIXER, as_lists, check_mixer, echo, load, mixer, run, sequences


@pytest.mark.parametrize("padding", ["right", "left"])
def test_results_come_back_packed_in_the_callers_order(device, padding):
    predictor = load(mixer(), device, **MIXER, padding=padding)
    for lengths in ([3, 0, 40, 1, 3, 38, 0], [5], [0, 0], [2] * 30 + [1] * 30, [300, 2] * 20):
        check_mixer(predictor, sequences(lengths))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=60),
    st.sampled_from(["right", "left", "none"]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, 1, 50]),
    st.sampled_from([None, 0, 10_000]),
)
def test_no_grouping_changes_the_results(lengths, padding, max_batch, max_tokens, run_cost):
    limits = {"max_batch": max_batch, "max_tokens": max_tokens, "run_cost": run_cost}
    for rows, width in check_mixer(load(mixer(), **MIXER, padding=padding, **limits), sequences(lengths)):
        assert rows <= (max_batch or 60)
        assert rows == 1 or rows * width <= (max_tokens or 512)


def test_the_caller_sees_packed_shapes_and_no_made_inputs():
    predictor = load(mixer(), **MIXER)
    assert predictor.get_input_names() == ["x"]
    assert [(spec.shape, spec.ragged) for spec in predictor.input_specs() + predictor.output_specs()] == [
        (["elements", 2], True),
        (["elements", 2], True),
        (["sequences", 2], False),
    ]


def test_nested_lod_passes_through_and_pooled_rows_keep_the_outer_levels(device):
    predictor = load(mixer(), device, **MIXER)
    x = predictor.get_input_handle("x")
    x.copy_from_cpu(np.ones((6, 2), np.float32))
    x.set_lod([[0, 2, 2, 3], [0, 1, 4, 6]])
    predictor.run()
    assert predictor.get_output_handle("mixed").lod() == [[0, 2, 2, 3], [0, 1, 4, 6]]
    total = predictor.get_output_handle("total")
    assert (total.lod(), total.copy_to_cpu()[:, 0].tolist()) == ([[0, 2, 2, 3]], [2, 6, 4])


def test_a_held_result_survives_later_runs_and_stays_in_the_predictors_place(device):
    predictor = load(mixer(), device, **MIXER)
    expected = np.concatenate(run(predictor, x=sequences([4, 2]))["mixed"])
    held = predictor.get_output_handle("mixed").data()
    assert predictor.get_output_handle("mixed").place() == device
    for seed in range(1, 6):
        check_mixer(predictor, sequences([4, 2], seed))
    predictor.try_shrink_memory()
    predictor.close()
    np.testing.assert_array_equal(np.asarray(held), expected)


def test_packed_data_may_be_shared_from_the_device(cuda_device):
    predictor = load(echo(x=AXES), cuda_device, inputs="x", pad_value=0)
    data = tb.Tensor(place=cuda_device)
    data.copy_from_cpu(np.arange(5, dtype=np.float32))
    data.set_lod([[0, 2, 5]])
    predictor.get_input_handle("x").share_external_data(data)
    predictor.run()
    assert as_lists(predictor.get_output_handle("x_out").to_sequences()) == [[0, 1], [2, 3, 4]]


def test_positions_can_start_above_zero():
    check_mixer(load(mixer(), **MIXER, first_position=2, padding="left"), sequences([3, 1]), first_position=2)


@pytest.mark.parametrize(("padding", "row"), [("right", [5, 9, 9]), ("left", [9, 9, 5])])
def test_padding_lies_on_the_side_asked_for(padding, row):
    predictor = load(
        echo(x=["batch", 3], mask=["batch", 1, 3]),
        inputs="x",
        mask="mask",
        mask_values=(0, -1e4),
        padding=padding,
        pad_value={"x": 9},
        per_sequence=["x_out", "mask_out"],
    )
    results = run(predictor, x=[[5]])
    assert results["x_out"].tolist() == [row]
    assert results["mask_out"].tolist() == [[[0 if value == 5 else -1e4 for value in row]]]


@pytest.mark.parametrize(("batch", "length"), [(1, "length"), (4, "length"), ("batch", 8), (4, 8)])
def test_fixed_batches_and_lengths_are_filled_up(device, batch, length):
    shapes = check_mixer(load(mixer(batch, length), device, **MIXER), sequences([8, 1, 0, 3, 5, 2]))
    assert all(rows == batch for rows, _ in shapes if batch != "batch")
    assert all(width == length for _, width in shapes if length != "length")


@pytest.mark.parametrize("names", [(None, None), ("?", "?"), ("free", "free")])
def test_axes_need_no_telling_names(names):
    check_mixer(load(mixer(*names), **MIXER), sequences([3, 1, 4]))


def test_a_model_that_is_not_told_of_padding_gets_none(device):
    graph = Graph("mean")
    graph.node("ReduceMean", graph.input("x", np.float32, AXES), axes=[1], keepdims=0, name="mean")
    graph.output("mean", np.float32, ["batch"])
    data = [[2, 4], [9], [1, 2, 3], [6, 8]]
    assert run(load(graph.serialize(), device, inputs="x"), x=data)["mean"].tolist() == [3, 9, 2, 7]


def test_an_empty_sequences_result_does_not_depend_on_its_neighbours():
    assert check_mixer(load(mixer(), **MIXER, run_cost=10_000), sequences([7, 0, 6]))[1] == (1, 1)


def test_other_inputs_follow_their_sequences_or_are_shared(device):
    graph = Graph("scale")
    y = graph.node("Mul", graph.input("x", np.float32, AXES), graph.input("scale", np.float32, ["batch", 1]))
    y = graph.node("Add", y, graph.input("bias", np.float32, []))
    y = graph.node("Add", y, graph.node("ReduceSum", graph.input("table", np.float32, ["rows"])))
    y = graph.node("Add", y, graph.input("ones", np.float32, AXES))
    graph.output(
        graph.node("Add", y, graph.input("tens", np.float32, ["batch", 1]), name="y"), np.float32, AXES
    )
    fill = {"ones": 1, "tens": 10}
    predictor = load(
        graph.serialize(), device, inputs="x", pad_value=0, fill=fill, shared="table", max_batch=2
    )
    results = run(predictor, x=[[1], [1, 2, 3], [1, 2]], scale=[[1], [2], [3]], bias=100, table=[1000, 1000])
    assert as_lists(results["y"]) == [[2112], [2113, 2115, 2117], [2114, 2117]]


def test_inputs_on_one_axis_share_a_mask():
    model = echo(ids=(np.int64, AXES), kinds=(np.int64, AXES), mask=(np.int64, AXES))
    results = run(load(model, inputs=["ids", "kinds"], mask="mask"), ids=[[1], [2, 3]], kinds=[[4], [5, 6]])
    assert [as_lists(value) for value in results.values()] == [[[1], [2, 3]], [[4], [5, 6]], [[1], [1, 1]]]


def test_inputs_of_independent_lengths_each_get_their_own(device):
    source, target = ["batch", "source"], ["batch", "target"]
    model = echo(a=source, b=target, a_mask=source, b_positions=(np.int64, target), b_lengths=["batch"])
    made = {"mask": "a_mask", "positions": {"b_positions": "b"}, "lengths": {"b_lengths": "b"}}
    a, b = [[1, 2, 3], [], [4], [5] * 40], [[6], [7, 8], [9, 9, 9], []]
    results = run(load(model, device, inputs=["a", "b"], **made), a=a, b=b)
    assert (as_lists(results["a_out"]), as_lists(results["b_out"])) == (a, b)
    assert as_lists(results["a_mask_out"]) == [[1] * len(row) for row in a]
    assert as_lists(results["b_positions_out"]) == [[0], [0, 1], [0, 1, 2], []]
    assert results["b_lengths_out"].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.card)])  # cuDNN's RNNs.
def test_a_time_major_lstm_matches_each_sequence_alone(device):
    random, graph = np.random.default_rng(1), Graph("lstm")
    weights = [graph.constant(random.normal(0, 0.3, (1, 12, size)).astype(np.float32)) for size in (2, 3)]
    x, lengths = (
        graph.input("x", np.float32, ["time", "batch", 2]),
        graph.input("lengths", np.int32, ["batch"]),
    )
    start = graph.input("start", np.float32, [1, "batch", 3])
    graph._append("LSTM", [x, *weights, "", lengths, start], ["all", "last"], {"hidden_size": 3})
    graph.output("all", np.float32, ["time", 1, "batch", 3])
    graph.output("last", np.float32, [1, "batch", 3])
    model, data = graph.serialize(), sequences([2, 5, 1, 4])

    results = run(
        load(model, device, inputs="x", lengths="lengths", fill={"start": 0.5}, time_major=True), x=data
    )
    plain = tb.create_predictor(model)
    for index, x in enumerate(data):
        alone = plain.predict({"x": x[:, None], "lengths": [len(x)], "start": np.full((1, 1, 3), 0.5)})
        np.testing.assert_allclose(results["all"][index], alone["all"][:, :, 0], atol=2e-3)
        np.testing.assert_allclose(results["last"][index], alone["last"][:, 0], atol=2e-3)


def test_the_length_may_be_the_last_axis(device):
    data = sequences([3, 1, 2])
    results = run(load(echo(x=["batch", 2, "time"]), device, inputs="x", pad_value=0), x=data)
    assert as_lists(results["x_out"]) == as_lists(data)


def test_the_length_axis_can_be_named_where_all_are_fixed():
    data = sequences([3, 1])
    predictor = load(echo(x=["batch", 2, 5]), inputs="x", length_axis=-1, outputs={"x_out": "x"})
    assert as_lists(run(predictor, x=data)["x_out"]) == as_lists(data)


def test_axes_with_invented_names_are_told_apart_at_load(device):
    graph = Graph("exported")
    x = graph.input("x", np.float32, [*AXES, 2])
    for name, axis in (("tokens", 2), ("pooled", 1)):
        total = graph.node("ReduceSum", x, [axis], keepdims=0)
        # A computed target hides the size from shape inference.
        target = graph.node("Abs", graph.node("Shape", total))
        graph.output(graph.node("Reshape", total, target, name=name), np.float32, ["batch", f"{name}_dim_1"])
    predictor = load(graph.serialize(), device, inputs="x", pad_value=0)
    assert [spec.shape for spec in predictor.output_specs()] == [["elements"], ["sequences", 2]]
    results = run(predictor, x=[[[1, 2], [3, 4]], [[5, 6]]])
    assert (as_lists(results["tokens"]), results["pooled"].tolist()) == ([[3, 7], [11]], [[4, 6], [5, 6]])


def halving(*, step_is_input=False):
    graph = Graph("halving")
    x, lengths = graph.input("x", np.float32, AXES), graph.input("lengths", np.int64, ["batch"])
    step = graph.input("step", np.int64, [1]) if step_is_input else [2]
    graph.output(graph.node("Slice", x, [0], [2**40], [1], step, name="y"), np.float32, ["batch", "half"])
    graph.output(graph.node("Div", graph.node("Add", lengths, 1), 2, name="y_lengths"), np.int64, ["batch"])
    return graph.serialize()


def test_an_output_can_have_lengths_of_its_own(device):
    predictor = load(halving(), device, inputs="x", lengths="lengths", output_lengths={"y": "y_lengths"})
    results = run(predictor, x=[[1, 2, 3], [], list(range(50)), [4, 5]])
    assert as_lists(results["y"]) == [[1, 3], [], list(range(0, 50, 2)), [4]]


@pytest.mark.parametrize("data", [[[1, 2, 3]], [[1], [2]]], ids=["at once", "equal by chance"])
def test_an_output_that_does_not_follow_the_length_is_never_unpadded(data):
    with pytest.raises(tb.ConfigError, match=r"Output 'y' has shape .* no row for each element of 'x'"):
        load(halving(), inputs="x", lengths="lengths")
    untried = load(halving(step_is_input=True), inputs="x", lengths="lengths")
    with pytest.raises(tb.ConfigError, match="no row for each element of 'x'"):
        run(untried, x=data, step=[2])


def test_strings_may_be_given_and_made_for_each_sequence():
    graph = Graph("labels")
    graph.node("Cast", graph.input("x", np.int64, AXES), to=TensorProto.STRING, name="text")
    graph.output("text", object, AXES)
    graph.output(
        graph.node("Identity", graph.input("tag", object, ["batch"]), name="same"), object, ["batch"]
    )
    predictor = load(graph.serialize(), inputs="x", pad_value=0, max_batch=1)
    results = run(predictor, x=[[1], [2, 3]], tag=["short", "long"])
    assert as_lists(results["text"]) == [["1"], ["2", "3"]]
    assert results["same"].tolist() == ["short", "long"]


def test_clones_have_buffers_of_their_own():
    first = load(mixer(), **MIXER)
    expected = run(first, x=sequences([2, 3]))["total"]
    check_mixer(first.clone(), sequences([2, 3], seed=1))
    np.testing.assert_array_equal(first.get_output_handle("total").copy_to_cpu(), expected)
