"""state="auto": what it finds, makes and refuses, held to the plain session.run loop."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorbind as tb
from models import seeded
from tests.models.sessions import DecodingLoop
from tests.state.models import MERGED, RECURRENT, alone, assert_close
from tests.support import decoders
from tests.support.graphs import model, predictor, session
from tests.support.interrupts import at_every_point

IN_PLACE = "append_cache_in_place"
TOKENS = np.random.default_rng(0).integers(0, 100, (3, 200))


@pytest.fixture(params=["auto", False], ids=["in place", "swapping"])
def llama(request, exported, device):
    p = predictor(exported("llama"), device, state="auto", passes=request.param)
    assert (IN_PLACE in p.applied_passes().applied) == bool(request.param)
    return p


def step(p, ids, **others):
    return p.predict({"input_ids": ids} | others)["logits"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in decoders.DECODERS),
        pytest.param("llama", {"half": True}, id="float16"),
        pytest.param("llama, eager attention", {"half": True}, id="eager float16", marks=pytest.mark.slow),
        *(pytest.param(name, {"dynamo": True}, marks=pytest.mark.slow) for name in ("llama", "gpt2")),
    ],
)
def test_token_ids_alone_give_the_logits_of_the_loop(exported, device, name, options):
    path = exported(name, **options)
    p, loop = predictor(path, device, state="auto"), DecodingLoop(session(path), 3)
    assert (p.get_input_names(), p.get_output_names()) == (["input_ids"], ["logits"])
    start = 0
    for count in 5, 1, 1, 1, 4, 1, 60, 1, 1:
        ids, start = TOKENS[:, start : start + count], start + count
        assert_close(step(p, ids), loop.step(ids), 3e-2 if "half" in options else 1e-4)
    assert p.state_lengths() == [start] * 3
    if "window" in name:
        assert "not plainly causal" in p.applied_passes().left_out[IN_PLACE]
    else:
        assert p.applied_passes().applied[IN_PLACE] == 2


def test_a_steady_step_in_place_binds_and_allocates_nothing(exported):
    p = predictor(exported("llama"), state="auto")
    for ids in [[1, 2, 3]], [[4]], [[5]], [[6]]:
        step(p, ids)
    before = p.stats()
    for token in range(50):
        step(p, [[token]])
    assert p.stats() == before | {"runs": before["runs"] + 50}


@pytest.mark.parametrize("half", [False, True])
def test_on_a_gpu_a_step_is_a_replay_that_copies_no_cache(mock, exported, half):
    path = exported("llama", half=True) if half else exported("llama")
    p = predictor(path, "cuda", state="auto", cuda_graphs=True)
    for ids in TOKENS[:1, :3], *TOKENS[0, 3:8].reshape(-1, 1, 1):
        step(p, ids)
    replays = p.graph_status().replays
    mock.reset_counts()
    logits = [step(p, [[token]])[0, 0] for token in TOKENS[0, 8:28]]
    assert_close(logits, alone(path, TOKENS[0, :28])[8:], 3e-2 if half else 1e-4)
    assert p.graph_status().replays == replays + 20
    # A token, its position and the lengths go up. One position of the cache has 256 bytes or more.
    assert mock.copied()["h2d"] <= 20 * 24
    assert mock.copied()["d2h"] == 20 * logits[0].nbytes


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompts_get_what_they_get_alone(llama, exported, side):
    lengths = np.array([6, 2, 4])
    mask = np.arange(6) < lengths[:, None] if side == "right" else np.arange(6) >= 6 - lengths[:, None]
    first = step(llama, TOKENS[:, :6], attention_mask=mask.astype(np.int64))
    second = step(llama, TOKENS[:, 6:7])
    assert llama.state_lengths() == [7, 3, 5]
    for row, kept in enumerate(mask):
        expected = alone(exported("llama"), [*TOKENS[row, :6][kept], TOKENS[row, 6]])
        assert_close([*first[row, kept], second[row, 0]], expected)


def test_reordering_and_truncating_follow_each_rows_own_text(llama, exported):
    random, texts = np.random.default_rng(1), [list(row) for row in TOKENS[:, :5]]
    plain = session(exported("llama"))
    step(llama, texts)
    for _ in range(12):
        order = random.integers(0, len(texts), random.integers(1, 5))
        llama.reorder_state(order)
        texts = [texts[row][: random.integers(len(texts[row]) // 2, len(texts[row]) + 2)] for row in order]
        llama.truncate_state([len(text) for text in texts])
        ids = random.integers(0, 100, (len(texts), random.choice([1, 1, 3])))
        for text, new, logits in zip(texts, ids, step(llama, ids), strict=True):
            text += list(new)
            assert_close(logits, alone(plain, text)[-len(new) :])


def test_pairs_in_a_config_are_reordered_and_truncated_too(device):
    source = seeded.decoder(layers=1, heads=2, width=16, vocabulary=100)
    p = predictor(source, device, state={"present.*": "past_key_values.*"})
    step(p, TOKENS[:2, :4], position_ids=[range(4)] * 2)
    p.reorder_state([1, 1, 0])
    p.truncate_state(3)
    logits = step(p, [[7], [8], [9]], position_ids=[[3]] * 3)
    for row, token, found in zip([1, 1, 0], [7, 8, 9], logits, strict=True):
        assert_close(found[0], alone(source, [*TOKENS[row, :3], token])[-1])


@pytest.mark.parametrize(
    ("method", "value"),
    [
        *(("reorder_state", rows) for rows in ([3], [-1], [], [0.0], [True], 1)),
        *(("truncate_state", length) for length in (5, -1, 1.5, [1, 1], [1, 1, 9], None)),
    ],
)
def test_rows_and_lengths_that_do_not_exist_are_refused(exported, method, value):
    p = predictor(exported("llama"), state="auto")
    step(p, TOKENS[:, :4])
    with pytest.raises(tb.ArgumentError, match="from 0 to"):
        getattr(p, method)(value)
    assert p.state_lengths() == [4, 4, 4]


@pytest.mark.parametrize("passes", ["auto", False])
def test_saved_state_moves_between_the_two_kinds_of_cache(llama, exported, passes):
    step(llama, TOKENS[:2, :6])
    llama.truncate_state([6, 3])
    other = predictor(exported("llama"), state="auto", passes=passes)
    other.set_state(pickle.loads(pickle.dumps(llama.get_state())))
    assert other.state_lengths() == [6, 3]
    assert_close(step(other, [[1], [2]]), step(llama, [[1], [2]]))


def test_state_of_even_rows_is_what_pairs_in_a_config_save(llama, exported):
    paired = predictor(exported("llama"), state={"present.*": "past_key_values.*"})
    step(paired, TOKENS[:1, :4], attention_mask=[[1] * 4], position_ids=[range(4)])
    llama.set_state(pickle.loads(pickle.dumps(paired.get_state())))
    assert_close(step(llama, TOKENS[:1, 4:5])[0], alone(exported("llama"), TOKENS[0, :5])[-1:])
    paired.set_state(llama.get_state())
    assert paired.state_lengths() == [5]


def test_state_saved_in_format_2_opens():
    p = predictor(MERGED, state="auto")
    p.set_state(pickle.loads((Path(__file__).parent / "state_v2.pickle").read_bytes()))
    assert p.state_lengths() == [3, 1]
    assert p.predict({"token": np.zeros((2, 1, 1, 1))})["logits"].ravel().tolist() == [9, 7]


def test_a_cache_that_was_read_never_changes(llama):
    step(llama, TOKENS[:1, :4])
    handle = llama.get_input_handle("past_key_values.0.key")
    seen, saved = np.asarray(handle.copy_to_cpu()), llama.get_state()
    copy = seen.copy()
    llama.truncate_state(1)
    step(llama, [[9, 9, 9]])
    assert seen.shape == (1, 2, 4, 8)
    np.testing.assert_array_equal([seen, saved["past_key_values.0.key"]], [copy, copy])
    with pytest.raises(tb.SharingError, match="set_state"):
        handle.copy_from_cpu(copy)


def test_passing_the_longest_context_names_it_and_loses_nothing(exported, device):
    p = predictor(exported("gpt2"), device, state="auto")
    step(p, TOKENS[:1, :199])
    with pytest.raises(tb.ShapeError, match="longest context is 200"):
        step(p, [[1, 2]])
    assert_close(step(p, TOKENS[:1, 199:])[0], alone(exported("gpt2"), TOKENS[0])[-1:])


def test_the_limit_of_rotary_positions_is_read_from_the_export(exported, tmp_path):
    shutil.copy(exported("llama"), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 8}))
    with pytest.raises(tb.ShapeError, match="longest context is 8"):
        step(predictor(tmp_path / "model.onnx", state="auto"), TOKENS[:1, :9])


@pytest.mark.parametrize(
    ("feed", "error"),
    [
        ({"input_ids": [[1000]]}, tb.RunError),
        ({"input_ids": [[1], [2]]}, tb.ShapeError),
        ({"input_ids": np.zeros((1, 0), np.int64)}, tb.ShapeError),
        ({"input_ids": [[1]], "attention_mask": [[1, 1]]}, tb.ShapeError),
        ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 0, 1]]}, tb.ShapeError),
    ],
)
def test_a_failed_step_leaves_the_cache(exported, feed, error):
    p = predictor(exported("llama"), state="auto")
    step(p, TOKENS[:1, :4])
    with pytest.raises(error):
        p.predict(feed)
    assert_close(step(p, TOKENS[:1, 4:5])[0], alone(exported("llama"), TOKENS[0, :5])[-1:])


@pytest.mark.slow
def test_an_interrupted_step_leaves_the_old_cache_or_the_new(exported):
    p, expected = predictor(exported("llama"), state="auto"), alone(exported("llama"), TOKENS[0, :6])

    def prepare():
        p.reset_state()
        step(p, TOKENS[:1, :4])

    def check(_):
        (length,) = p.state_lengths()
        assert_close(step(p, TOKENS[:1, length : length + 1])[0, 0], expected[length])

    at_every_point(prepare, lambda _: step(p, TOKENS[:1, 4:5]), check)


def test_state_that_is_written_once_is_held(device):
    p, token = predictor(MERGED, device, state="auto"), {"token": np.ones((1, 1, 1, 1))}
    with pytest.raises(tb.NotReadyError, match="'encoded'"):
        p.predict(token)
    encoded = {"encoded": np.ones((1, 1, 3, 1))}
    assert [p.predict(token | more)["logits"].item() for more in (encoded, {}, encoded)] == [7, 8, 9]
    with pytest.raises(tb.UsageError, match="differs from that of the first step"):
        p.predict(token | {"encoded": np.zeros((1, 1, 3, 1))})
    with pytest.raises(tb.ArgumentError, match="use_cache_branch"):
        p.predict(token | {"use_cache_branch": [False]})
    p.truncate_state(1)
    assert p.predict(token)["logits"].item() == 8


def test_the_long_form_holds_state_too():
    own = {"input": "past_own", "shape": [1, 1, 0, 1], "grows": 2}
    cross = {"input": "past_cross", "shape": [1, 1, 0, 1], "held": True}
    p = predictor(MERGED, state={"present_own": own, "present_cross": cross})
    feed = {"token": np.ones((1, 1, 1, 1)), "encoded": np.ones((1, 1, 3, 1))}
    assert [p.predict(feed | {"use_cache_branch": [n > 0]})["logits"].item() for n in range(3)] == [7, 8, 9]


def test_a_recurrent_state_is_found_from_the_flow_alone():
    p, x = predictor(RECURRENT, state="auto"), np.random.default_rng(0).random((6, 2, 3), np.float32)
    assert p.state_pairs() == {"q": "p"}
    expected = session(RECURRENT).run(["y"], {"x": x, "p": np.zeros((1, 2, 4), np.float32)})[0]
    assert_close(np.concatenate([p.predict({"x": part})["y"] for part in np.split(x, 3)]), expected)
    with pytest.raises(tb.UsageError, match="fixed size"):
        p.truncate_state(0)


@pytest.mark.parametrize("state", ["auto", {"state_out": "state_in"}])
def test_names_that_an_exporter_made_up_do_not_make_an_axis_grow(state):
    text = """(float[x_dynamic_axes_1, 2] x, float[state_in_dynamic_axes_1, 2] state_in)
        => (float[state_out_dynamic_axes_1, 2] state_out, float[n, 2] y) {
        state_out = Add(x, state_in)
        y = Neg(state_out)
    }"""
    p = predictor(text, state=state)
    assert [p.predict({"x": [[1, 2]]})["y"].tolist() for _ in range(2)] == [[[-1, -2]], [[-2, -4]]]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }", "no output continues|does not tell"),
        ("(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Add(a, b) }", "does not tell"),
        (
            "(float[n] x, float[a, b] state_in) => (float[a, b] state_out) { state_out = Add(state_in, x) }",
            "first shape",
        ),
    ],
)
def test_what_cannot_be_worked_out_fails_at_load_with_the_long_form(text, problem):
    with pytest.raises(tb.ConfigError, match=f"({problem}).*'shape': \\[...\\], 'grows': axis"):
        predictor(model(text), state="auto")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_only_the_last_tokens_logits_are_computed_when_asked(exported, name):
    p = predictor(exported(name), state="auto", outputs={"logits": "last"})
    assert {IN_PLACE, "cancel_reshapes", "compute_only_what_is_read"} <= p.applied_passes().applied.keys()
    found = step(p, TOKENS[:2, :5], attention_mask=[[1] * 5, [1, 1, 1, 0, 0]])
    assert_close(found, [alone(exported(name), text)[-1] for text in (TOKENS[0, :5], TOKENS[1, :3])])


def test_state_that_is_the_only_output_is_returned():
    text = "(float[n, new] x, float[n, past] seen) => (float[n, all] y) { y = Concat<axis = 1>(seen, x) }"
    p = predictor(text, state="auto")
    assert [p.predict({"x": [[n]]})["y"].tolist() for n in (1, 2)] == [[[1]], [[1, 2]]]
