"""Settings that do not fit fail at load, and a bad sequence is named by its index."""

import pickle

import numpy as np
import pytest

import tensorbind as tb
from models.graph import Graph
from tensorbind.runtime.runner import Runner
from tests.ragged.padded import AXES, MIXER, as_lists, check_mixer, echo, load, lookup, mixer, run, sequences
from tests.support import graphs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": []}, "inputs"),
        ({"inputs": ["x", "x"]}, "'x' is in inputs and again in inputs"),
        ({"mask": "m", "fill": {"m": 1}}, "'m' is in mask and again in fill"),
        ({"mask": {"m": "y"}}, "mask refers to 'y', which is not among the packed inputs"),
        ({"mask": ["m"]}, "should be an input's name"),
        ({"max_length": {"y": 3}}, "max_length refers to 'y'"),
        ({"max_length": 0}, "max_length"),
        ({"max_batch": True}, "should be a number"),
        ({"padding": "both"}, "'right', 'left' or 'none'"),
        ({"offsets": "o", "mask": "m"}, "offsets is for a model that takes packed data"),
        ({"longest": "n"}, "longest has no effect without offsets"),
        ({"buckets": [8], "padding": "none"}, "buckets are lengths to pad to"),
        ({"mask": "m", "mask_values": (1, 1)}, "must differ"),
        ({"masks": "m"}, "Did you mean 'mask'"),
    ],
)
def test_contradictory_settings_need_no_model_to_fail(settings, message):
    with pytest.raises(tb.ConfigError, match=message):
        tb.Ragged(**{"inputs": "x", **settings})


@pytest.mark.parametrize("suffix", ["toml", "json", "yaml"])
def test_settings_survive_files_and_pickles(tmp_path, suffix):
    ragged = tb.Ragged(
        inputs=["a", "b"],
        mask={"m": "b"},
        mask_values=(0, -1e4),
        fill={"f": 2},
        max_length={"a": 9},
        buckets=[4],
    )
    tb.Config(tmp_path / "model.onnx", ragged=ragged).to_file(tmp_path / f"config.{suffix}")
    assert tb.Config.from_file(tmp_path / f"config.{suffix}").ragged == ragged
    assert pickle.loads(pickle.dumps(ragged)) == ragged


@pytest.mark.parametrize(
    ("others", "settings", "message"),
    [
        ({}, {"inputs": "xx"}, "ragged.inputs names 'xx', which is not an input .* Did you mean 'x'"),
        ({}, {"mask": "x_out"}, "ragged.mask names 'x_out', which is not an input"),
        ({}, {"fill": {"f": 0}}, "ragged.fill names 'f'"),
        ({}, {"drop": "y"}, "ragged.drop names 'y', which is not an output"),
        ({}, {"drop": "x_out"}, "names every output"),
        ({}, {"per_sequence": "x_out"}, "has the padded length as an axis"),
        ({"x": ["total"]}, {}, "no room for a batch and a length.*offsets"),
        ({"x": (np.uint8, AXES)}, {"pad_value": -1}, "puts -1 in 'x', whose type, uint8, cannot hold it"),
        ({"x": ["batch", 8]}, {"padding": "none"}, "fixed length of 8"),
        ({"x": ["batch", 8]}, {}, r"does not tell what its rows are.*outputs=\{'x_out': 'x'\}"),
        ({"x": ["time", "batch"]}, {}, "Set time_major=True"),
        ({"x": ["batch", 3, "height", "width"]}, {}, r"any of the axes \[2, 3\]"),
        ({}, {"length_axis": 2}, "length_axis is 2"),
        ({"m": AXES}, {}, "Input 'm' .* does not say where it comes from.*mask='m'"),
        ({"m": ["batch"]}, {"mask": "m"}, "one value for each element of 'x'"),
        ({"m": ["batch", 3]}, {"mask": "m"}, r"'m' has shape \[batch, 3\]"),
        ({"m": [*AXES, "length"]}, {"mask": "m"}, "Name the input that takes the mask"),
        ({"m": (object, AXES)}, {"mask": "m"}, "takes strings"),
        ({"n": AXES}, {"lengths": "n"}, "one value for each sequence"),
        ({"p": (np.bool_, AXES)}, {"positions": "p"}, "bool, cannot count elements"),
        ({"f": (np.int64, AXES)}, {"fill": {"f": 0.5}}, "puts 0.5 in 'f'"),
        ({"f": ["batch", 4, "past"]}, {"fill": {"f": 0}}, "cannot size 'f'"),
        ({"s": []}, {}, r"Output 's_out' .* drop=\['s_out'\]"),
        ({"n": ["batch"]}, {"outputs": {"n_out": "x"}}, "no axis for the length"),
        ({"n": ["batch"]}, {"output_lengths": {"x_out": "n_out"}}, "one integer for each sequence"),
        ({"x": [2, "length"], "y": [3, "length"]}, {"inputs": ["x", "y"]}, "fixed batches of 2 and of 3"),
        ({"o": AXES}, {"offsets": "o"}, "ragged.offsets makes a list of numbers"),
    ],
)
def test_settings_that_do_not_fit_the_model_fail_at_load(others, settings, message):
    with pytest.raises(tb.ConfigError, match=message):
        load(echo(**{"x": AXES, **others}), **{"inputs": "x", **settings})


def test_an_output_with_two_length_axes_can_be_dropped():
    graph = Graph("scores")
    x = graph.input("x", np.float32, [*AXES, 2])
    graph.node("MatMul", x, graph.node("Transpose", x, perm=[0, 2, 1]), name="scores")
    graph.output("scores", np.float32, [*AXES, "length"])
    graph.output(graph.node("Neg", x, name="y"), np.float32, [*AXES, 2])
    with pytest.raises(tb.ConfigError, match=r"drop=\['scores'\]"):
        load(graph.serialize(), inputs="x")
    assert list(run(load(graph.serialize(), inputs="x", drop="scores"), x=sequences([2]))) == ["y"]


@pytest.mark.parametrize(
    ("model", "settings"), [(mixer(), {"max_length": 8}), (mixer(length=8), {})], ids=["set", "fixed"]
)
def test_a_sequence_beyond_a_known_limit_is_named(model, settings):
    predictor = load(model, **MIXER, **settings)
    with pytest.raises(tb.ShapeError, match=r"Sequence 2 of input 'x' is too long: it has 9 .* at most 8"):
        run(predictor, x=sequences([8, 1, 9, 2, 30]))
    check_mixer(predictor, sequences([8, 1]))


def test_lengths_never_overflow_their_type():
    predictor = load(echo(x=AXES, n=(np.int8, ["batch"])), inputs="x", lengths="n")
    with pytest.raises(tb.ShapeError, match=r"Sequence 1 .* at most 127"):
        run(predictor, x=[[0] * 127, [0] * 128])


@pytest.mark.parametrize("limit", [16, 21])
def test_a_limit_that_only_the_model_knows_is_found(limit):
    predictor = load(lookup(limit), inputs="ids", pad_value=0)
    for lengths, index in (([3, limit, limit + 1, 90], 2), ([1, limit + 2], 1)):
        with pytest.raises(
            tb.ShapeError, match=f"Sequence {index} of input 'ids' is too long.*length={limit} "
        ):
            run(predictor, ids=[[1] * length for length in lengths])
    assert as_lists(run(predictor, ids=[[1] * limit])["y"]) == [[101] * limit]


@pytest.mark.parametrize("index", [0, 3, 6])
def test_a_bad_value_is_blamed_on_its_sequence_and_not_on_its_length(index):
    data = [[1] * length for length in (5, 6, 5, 7, 6, 5, 6)]
    data[index][-1] = 10
    predictor = load(lookup(16), inputs="ids", pad_value=0)
    with pytest.raises(tb.RunError, match=f"Sequence {index}, of . elements, makes the model fail.*Gather"):
        run(predictor, ids=data)
    with pytest.raises(tb.NotReadyError):
        predictor.get_output_handle("y").copy_to_cpu()


def test_a_model_that_needs_even_lengths_is_not_said_to_have_a_limit():
    graph = Graph("pairs")
    pairs = graph.node("Reshape", graph.input("x", np.float32, AXES), [0, -1, 2])
    graph.output(graph.node("Flatten", pairs, name="y"), np.float32, AXES)
    with pytest.raises(tb.RunError, match="Sequence 1, of 7 elements"):
        run(load(graph.serialize(), inputs="x"), x=[[0] * 4, [0] * 7])


def test_a_pad_value_that_the_model_refuses_is_not_used(caplog):
    results = run(load(lookup(16), inputs="ids", pad_value=10), ids=[[1, 2], [1]])
    assert as_lists(results["y"]) == [[101, 102], [101]]
    assert "in a trial" in caplog.text


def test_a_cancelled_run_is_not_tried_again(monkeypatch):
    calls = []

    def cancelled(self, feeds):
        calls.append(feeds)
        raise tb.RunCancelledError("Cancelled.")

    predictor = load(echo(x=AXES), inputs="x")
    monkeypatch.setattr(Runner, "run_on", cancelled)
    with pytest.raises(tb.RunCancelledError):
        run(predictor, x=[[0], [0, 0]])
    assert len(calls) == 1


def test_inputs_must_agree_on_their_sequences():
    predictor = load(echo(x=AXES, y=AXES, z=["batch"]), inputs=["x", "y"])
    with pytest.raises(tb.LoDError, match="'x' has 2 sequences, but 'y' has 1"):
        run(predictor, x=[[1], [2]], y=[[1, 2]], z=[0, 0])
    with pytest.raises(tb.LoDError, match="Sequence 1 has 1 elements in input 'x' and 2 in 'y'"):
        run(predictor, x=[[1], [2]], y=[[1], [2, 3]], z=[0, 0])
    with pytest.raises(tb.ShapeError, match=r"'z' takes a row for each of the 2 sequences.*shared=\['z'\]"):
        run(predictor, x=[[1], [2]], y=[[1], [2]], z=[0, 0, 0])


def test_new_data_needs_its_lod_again():
    predictor = load(echo(x=AXES), inputs="x")
    run(predictor, x=[[1], [2, 3]])
    predictor.get_input_handle("x").copy_from_cpu([4, 5, 6])
    with pytest.raises(tb.TensorbindError, match="set_lod"):
        predictor.run()


def test_an_input_whose_axis_may_not_be_the_batch_is_not_guessed_at():
    text = "(int64[b, s] x, float[v] table) => (float[b, s] y) { y = Gather(table, x) }"
    with pytest.raises(tb.ConfigError, match=r"per_sequence=\['table'\].*shared=\['table'\]"):
        graphs.predictor(text, ragged=tb.Ragged(inputs=["x"]))
    p = graphs.predictor(text, ragged=tb.Ragged(inputs=["x"], shared=["table"]))
    assert p.predict({"x": [[0], [0], [0, 1]], "table": [10, 20, 30]})["y"].tolist() == [10, 10, 10, 20]


def test_an_output_with_two_batch_axes_is_refused():
    text = "(float[b, s] x) => (float[u, v] y) { t = Transpose(x) y = MatMul(x, t) }"
    with pytest.raises(tb.ArgumentError, match="'y'"):
        graphs.predictor(text, ragged=tb.Ragged(inputs=["x"]))
