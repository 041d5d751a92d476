"""A sequence's result is what `session.run` gives for it alone, whatever the model and its neighbours."""

import numpy as np
import onnx
import pytest

import tensorbind as tb
from models import public
from tensorbind.graph.analysis.rows import row_obstacle
from tests.ragged.padded import load, recorded_groups, run
from tests.support import exports, graphs
from tests.support.random_graphs import (
    HARMLESS,
    MIXING_ROWS,
    READING_PADDING,
    assert_as_alone,
    awkward_sequences,
    model_of,
    random_model,
)

MASKED = {"inputs": "x", "mask": "mask", "run_cost": 10_000}


def sharing(predictor, **inputs):
    """The results, and what the sequences shared: "padding", "rows" or "nothing"."""
    with recorded_groups() as groups:
        results = run(predictor, **inputs)
    (sequences,) = inputs.values()
    if any(len(sequences[index]) < group.widths[0] for group in groups for index in group.indices):
        return results, "padding"
    return results, "rows" if len(groups) < len(sequences) else "nothing"


def checked(model, seed=0, message="", **settings):
    data, session = awkward_sequences(seed), graphs.session(model)
    results, shared = sharing(load(model, **MASKED, **settings), x=data)
    for parts in zip(data, results["tokens"], results["pooled"], strict=True):
        assert_as_alone(session, *parts, message)
    return shared


@pytest.mark.parametrize("step", HARMLESS)
def test_harmless_padding_is_used(step, caplog):
    assert checked(model_of([step])) == "padding"
    assert not caplog.text


@pytest.mark.parametrize("step", READING_PADDING)
def test_a_model_that_reads_the_padding_gets_equal_lengths_and_the_log_says_why(step, caplog):
    assert checked(model_of([step])) == "rows"
    assert "Only sequences of equal length run together, because" in caplog.text


@pytest.mark.parametrize("step", MIXING_ROWS)
def test_a_model_that_mixes_rows_gets_one_at_a_time_and_the_log_says_why(step, caplog):
    assert checked(model_of([step])) == "nothing"
    assert "Each sequence runs alone, because its" in caplog.text


@pytest.mark.parametrize(("ending", "side"), [("first", "right"), ("last", "left")])
def test_an_output_from_one_end_needs_the_padding_at_the_other(ending, side):
    model = model_of(["attention"], ending)
    for padding in "left", "right":
        assert checked(model, padding=padding) == ("padding" if padding == side else "rows")


def test_random_models_give_each_sequence_its_own_result():
    settings = [{}, {}, {"padding": "left"}, {"buckets": [4, 32]}, {"pad_value": 7}]
    outcomes = []
    for seed in range(250):
        message, model = random_model(seed)
        outcomes.append(checked(model, seed, f"{seed}: {message}", **settings[seed % len(settings)]))
    assert min(map(outcomes.count, ("padding", "rows", "nothing"))) > 10


def test_a_fixed_batch_whose_rows_mix_is_filled_with_one_sequence():
    text = "(float[3, n] x) => (float[3, n] y) { m = ReduceMax(x, rows) y = Sub(x, m) }"
    results = run(load(graphs.model(text, rows=[0]), inputs="x"), x=[[1, 2], [5, 9]])
    assert [each.tolist() for each in results["y"]] == [[0, 0], [0, 0]]


def test_clones_do_not_examine_the_model_again(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(model_of(["convolution"]))
    first = load(path, **MASKED)
    path.write_bytes(model_of(["tanh"]))
    assert sharing(first.clone(), x=awkward_sequences(0))[1] == "rows"


def test_a_mask_that_is_made_from_the_lengths_is_followed():
    text = """(float[b, n] x, int64[b] lengths) => (float[b] y) {
        sizes = Shape(x) n = Gather(sizes, one) places = Range(zero, n, one) ends = Unsqueeze(lengths, last)
        real = Less(places, ends) kept = Where(real, x, low) y = ReduceMax<keepdims = 0>(kept, last) }"""
    model = graphs.model(text, zero=0, one=1, last=[1], low=np.float32("-inf"))
    results, shared = sharing(load(model, inputs="x", lengths="lengths"), x=[[-3], [-5, -4]])
    assert (results["y"].tolist(), shared) == ([-3, -4], "padding")


def assert_text_model(path, words, expected):
    random, session = np.random.default_rng(0), graphs.session(path)
    data = [random.integers(3, words, length) for length in (3, 4, 4, 6, 7)]
    fill = {each.name: 0 for each in session.get_inputs()[2:]}
    predictor = load(path, inputs="input_ids", mask="attention_mask", fill=fill)
    results, shared = sharing(predictor, input_ids=data)
    assert shared == expected
    for ids, found in zip(data, next(iter(results.values())), strict=True):
        feeds = {"input_ids": ids[None], "attention_mask": np.ones_like(ids[None])}
        alone = session.run(None, feeds | {name: np.zeros_like(ids[None]) for name in fill})[0][0]
        np.testing.assert_allclose(found, alone, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dynamo"), exports.EXPORTS)
def test_stock_exports_are_shown_to_be_safe(tmp_path, architecture, dynamo):
    path = exports.export(architecture, tmp_path / "model.onnx", dynamo=dynamo)
    assert row_obstacle(onnx.load(path)) is None
    if architecture != "vit":
        assert_text_model(path, 100, "padding")


@pytest.mark.slow
def test_minilm_is_padded_in_float_and_runs_alone_in_int8():
    assert_text_model(public.minilm(), 30_000, "padding")
    assert_text_model(public.minilm_quantized(), 30_000, "nothing")


def test_a_seeded_model_draws_no_numbers_at_load():
    model = graphs.model("(float[b, n] x) => (float[b, other] y) { y = RandomNormalLike<seed = 1.0>(x) }")
    found = tb.create_predictor(tb.Config(model, ragged=tb.Ragged(inputs="x"))).predict({"x": [[0, 0]]})["y"]
    assert (
        found.tolist() == graphs.session(model).run(None, {"x": np.zeros((1, 2), np.float32)})[0][0].tolist()
    )
