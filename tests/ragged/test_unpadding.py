import logging
from unittest.mock import patch

import numpy as np
import pytest

import tensorbind as tb
from models import public, stock
from tensorbind.ragged.step.masks import MaskPlan
from tests.ort.models import POSITIONS, WORDS, assert_close, batch, encoder, recorded_shapes, saved
from tests.support import exports, graphs
from tests.support.programs import run_program

CLASSIFIER, EMBEDDER = encoder(), encoder("score", "hidden", "across")
POOLING = """(float[n, t, 512] x, float[n, t] mask, float scale) => (float[n, 512] y)
    <int64[1] one = {1}, int64[1] two = {2}> {
    h = MatMul(x, w) m = Unsqueeze(mask, two) kept = Mul(h, m) total = ReduceSum<keepdims = 0>(kept, one)
    y = Mul(total, scale)
}"""


def compare(predictor, model, feeds, mask="mask"):
    """Require `session.run`'s results, and give the share of the positions that ran."""
    predictor.predict(feeds)
    with recorded_shapes(mask) as shapes:
        found = predictor.predict(feeds)
    assert_close(found.values(), graphs.session(model).run(None, feeds))
    return sum(rows * width for rows, width in shapes) / feeds[mask].size if shapes else 1


@pytest.fixture(scope="module")
def classifier():
    return graphs.predictor(CLASSIFIER, threads=1)


def test_a_classifier_runs_without_its_padding_by_default(classifier):
    assert classifier.applied_passes().unpads
    assert compare(classifier, CLASSIFIER, batch()) < 0.5
    assert compare(classifier, CLASSIFIER, batch([2])) < 0.1
    assert compare(classifier, CLASSIFIER, batch([60] * 4)) == 1
    assert compare(classifier, CLASSIFIER, batch([2] * 4) | {"mask": batch([2])["mask"]}) == 1


def test_a_call_gives_the_same_bits_whatever_came_before():
    predictor = graphs.predictor(CLASSIFIER, threads=1)
    first, second = (predictor.predict(batch())["score"] for _ in range(2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize(
    "row", [[0] * 60, [0] * 5 + [1] * 3 + [0] * 52, [1, 0, 1] + [0] * 57, [2] + [0] * 59]
)
def test_a_row_that_is_not_plainly_padded_on_the_right_keeps_its_width(classifier, row):
    feeds = batch([2] * 20)
    feeds["mask"][7] = row
    with recorded_shapes() as shapes:
        assert compare(classifier, CLASSIFIER, feeds) < 0.2
    assert shapes[-2:] == [(1, 60), (19, 2)]


def test_padding_on_the_left_stays(classifier):
    feeds = batch()
    assert compare(classifier, CLASSIFIER, feeds | {"mask": feeds["mask"][:, ::-1].copy()}) == 1


def test_what_the_model_refuses_in_the_padding_is_still_refused(classifier):
    classifier.predict(feeds := batch())
    for index in (WORDS, -WORDS - 1):
        feeds["ids"][5, 40] = index
        with pytest.raises(tb.RunError, match=r"out of data bounds.*'ids' \[20, 60\]"):
            classifier.predict(feeds)
    with pytest.raises(tb.RunError, match="broadcast"):
        classifier.predict(batch(width=POSITIONS + 1))
    assert compare(classifier, CLASSIFIER, batch()) < 0.5


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"low": 0}, "Softmax node may read the padding"),
        ({"before": "big = Mul(placed, low) e = Mul(big, low)"}, "in a trial"),
        ({"after": "mean = ReduceMean(mixed, one) hidden = Add(mixed, mean)"}, "ReduceMean node may read"),
        ({"after": "mean = ReduceMean(mixed, zero) hidden = Add(mixed, mean)"}, "may mix rows"),
        (
            {"before": "q, s, z = DynamicQuantizeLinear(placed) e = DequantizeLinear(q, s, z)"},
            "DynamicQuantize",
        ),
    ],
)
def test_a_model_that_padding_reaches_runs_as_it_is(changes, reason, caplog):
    model = encoder("score", "hidden", **changes)
    predictor = graphs.predictor(model, unpad=True, passes=False)
    assert reason in predictor.applied_passes().unpad_obstacle
    assert f"unpad=True has no effect, because {predictor.applied_passes().unpad_obstacle}" in caplog.text
    assert compare(predictor, model, batch()) == 1


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (EMBEDDER, {}, "output 'hidden' has a length axis, which needs unpad=True"),
        (CLASSIFIER, {"unpad": False}, "unpad is off"),
        (CLASSIFIER, {"passes": False}, "passes is off"),
        (CLASSIFIER, {"optimization": "basic"}, "optimization is 'basic'"),
    ],
    ids=["embedder", "off", "no passes", "less optimised"],
)
def test_auto_leaves_these_alone(model, settings, reason, caplog):
    with caplog.at_level(logging.WARNING):
        predictor = graphs.predictor(model, **settings)
    assert (predictor.applied_passes().unpad_obstacle, caplog.text) == (reason, "")
    assert compare(predictor, model, batch()) == 1


def test_auto_is_not_for_a_gpu(cuda_device):
    assert not graphs.predictor(CLASSIFIER, cuda_device).applied_passes().unpads


@pytest.mark.parametrize("lengths", [(60, 3, 0, 5, 2, 30) * 40, (60, 59), (4,)], ids=len)
def test_true_makes_padded_positions_zero_however_little_is_saved(device, lengths):
    feeds = batch(lengths)
    score, hidden, across = graphs.session(EMBEDDER).run(None, feeds)
    is_padding = (feeds["mask"] == 0) & feeds["mask"].any(axis=1, keepdims=True)
    hidden[is_padding] = across.transpose(0, 2, 1)[is_padding] = 0
    predictor = graphs.predictor(EMBEDDER, device, unpad=True, passes=False, threads=1)
    found = predictor.predict(feeds)
    # A row that is all masked has lost three digits to its mask.
    for one, other in zip(found.values(), [score, hidden, across], strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3 * np.abs(other).max())
    assert not found["hidden"][is_padding].any()


@pytest.mark.parametrize("how", ["mean", "max", "first", "last"])
@pytest.mark.parametrize("name", ["hidden", "across"])
def test_a_reduced_embedder_needs_no_zeros(name, how):
    feeds = batch()
    feeds["mask"][1:4, :5] = [0] * 5, [0, 0, 1, 1, 0], [1, 0, 1, 0, 0]
    settings = {"outputs": {name: how}, "threads": 1}
    predictor, plain = (graphs.predictor(EMBEDDER, unpad=unpad, **settings) for unpad in ("auto", False))
    with recorded_shapes() as shapes:
        assert_close(predictor.predict(feeds).values(), plain.predict(feeds).values())
    assert min(width for _, width in shapes) < 60


def test_the_last_of_values_that_padding_reaches_keeps_it():
    model = encoder("hidden", after="mean = ReduceMean(mixed, one) hidden = Add(mixed, mean)")
    assert "ReduceMean" in graphs.predictor(model, outputs={"hidden": "last"}).applied_passes().unpad_obstacle


def attention_pooling(inputs, gate):
    text = f"""(int64[n, t] ids, int64[n, t] mask {inputs}) => (float[n, 512] y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}, float unit = {{1}}, float low = {{-1e4}}> {{
        e = Gather(words, ids) h = MatMul(e, dense) scores = ReduceSum<keepdims = 0>(h, two)
        {gate} own = Cast<to = 1>(mask) real = Mul(own, other) padding = Sub(unit, real)
        bias = Mul(padding, low) masked = Add(scores, bias) weights = Softmax(masked)
        column = Unsqueeze(weights, two) kept = Mul(column, h) y = ReduceSum<keepdims = 0>(kept, one)
    }}"""
    words = np.random.default_rng(0).normal(size=(WORDS, 512)).astype(np.float32)
    dense, allowed = np.eye(512, dtype=np.float32) / 32, np.float32(np.arange(WORDS) > 0)
    return graphs.model(text, words=words, dense=dense, allowed=allowed), words


@pytest.mark.parametrize(
    ("inputs", "gate"),
    [
        (", int64[n, t] span_mask", "other = Cast<to = 1>(span_mask)"),
        ("", "is_word = Cast<to = 9>(ids) other = Cast<to = 1>(is_word)"),
        ("", "other = Gather(allowed, ids)"),
    ],
)
def test_padding_stays_where_another_input_may_mask_every_token(inputs, gate):
    (model, _), feeds = attention_pooling(inputs, gate), batch()
    feeds["ids"] *= 1 - feeds["mask"]
    predictor = graphs.predictor(model, threads=1)
    assert "may mask every token" in predictor.applied_passes().unpad_obstacle
    assert compare(predictor, model, feeds | ({"span_mask": 0 * feeds["mask"]} if inputs else {})) == 1


def test_padding_stays_for_weights_that_are_fed():
    model, words = attention_pooling(f", float[{WORDS}, 512] words", "other = Identity(unit)")
    predictor = graphs.predictor(model, threads=1)
    assert compare(predictor, model, batch()) < 0.5
    assert compare(predictor, model, batch() | {"words": words * 1e4}) == 1


def test_a_batch_that_is_fixed_at_one_row_is_cut_too():
    model = encoder(batch=1)
    assert compare(graphs.predictor(model, threads=1), model, batch([3])) < 0.1


def test_floats_are_dropped_unless_a_mask_would_not_keep_them_out():
    model = graphs.model(POOLING, w=np.eye(512, dtype=np.float32))
    predictor, mask = graphs.predictor(model, threads=1), batch()["mask"].astype(np.float32)
    x = np.random.default_rng(0).normal(size=(*mask.shape, 512)).astype(np.float32)
    feeds = {"x": x, "mask": mask, "scale": np.array(2, np.float32)}
    assert compare(predictor, model, feeds) < 0.5
    x[1, 50] = np.nan
    assert compare(predictor, model, feeds) == 1


def test_a_model_that_is_too_small_to_gain_is_not_regrouped():
    model = graphs.model(POOLING.replace("512", "4"), w=np.eye(4, dtype=np.float32))
    feeds = {
        "x": graphs.floats(20, 60, 4) / 4800,
        "mask": np.float32(batch()["mask"]),
        "scale": np.ones((), "f"),
    }
    assert compare(graphs.predictor(model), model, feeds) == 1


def test_handles_keep_their_promises(classifier):
    predictor, expected = classifier.clone(), classifier.predict(batch())["score"]
    for name, value in batch().items():
        predictor.get_input_handle(name).copy_from_cpu(value)
    predictor.run()
    held = (score := predictor.get_output_handle("score")).data()
    predictor.get_input_handle("ids").mutable_data()[...] = 1
    score.share_external_data(target := np.zeros_like(expected))
    predictor.run()
    assert np.array_equal(held, expected)
    assert_close([target], graphs.session(CLASSIFIER).run(None, batch() | {"ids": np.ones((20, 60), int)}))


def test_a_cancelled_run_is_not_tried_again_whole(classifier):
    predictor, original = classifier.clone(), MaskPlan.cut
    cancelling = patch.object(MaskPlan, "cut", lambda *arguments: predictor.cancel() or original(*arguments))
    with cancelling, pytest.raises(tb.RunCancelledError):
        predictor.predict(batch())


def test_true_is_refused_beside_state_and_ragged():
    for settings in ({"state": {"y": "x"}}, {"ragged": {"inputs": "ids"}}):
        with pytest.raises(tb.ConfigError, match=f"unpad=True .* {next(iter(settings))} rules out"):
            tb.Config(CLASSIFIER, unpad=True, **settings)


def test_a_later_load_takes_the_proof_from_the_cache_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBIND_CACHE", str(tmp_path / "cache"))
    path = saved(CLASSIFIER, tmp_path / "model.onnx")
    assert tb.create_predictor(path).applied_passes().unpads
    run_program(f"""
        import sys, tensorbind as tb
        assert tb.create_predictor({str(path)!r}).applied_passes().unpads and "onnx" not in sys.modules
    """)
    assert not tb.create_predictor(saved(encoder(low=0), path)).applied_passes().unpads


@pytest.mark.slow
def test_the_stock_reranker_gives_its_scores_from_half_the_positions():
    model, (ids, mask) = (stock.cross_encoder() / "model.onnx").read_bytes(), batch().values()
    feeds = {"input_ids": ids + 2000, "attention_mask": mask, "token_type_ids": 0 * ids}
    assert compare(graphs.predictor(model), model, feeds, "attention_mask") < 0.5
    assert not tb.create_predictor(tb.Config(public.minilm_quantized(), unpad=True)).applied_passes().unpads


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "llama"])
def test_stock_transformers_are_unpadded(tmp_path, architecture):
    path = exports.export(architecture, tmp_path / "model.onnx", dynamo=False)
    feeds = exports.feed_for(architecture, np.random.default_rng(0), 64, 100)
    (expected,) = graphs.session(path.read_bytes()).run(None, feeds)
    with recorded_shapes("attention_mask") as shapes:
        found = tb.create_predictor(tb.Config(path, unpad=True, threads=1)).predict(feeds)
    assert max(rows for rows, _ in shapes) > 1
    assert_close(found.values(), [expected * feeds["attention_mask"][..., None].astype(np.float32)])
