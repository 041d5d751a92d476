"""Streams: each gets what it gets alone, whatever the others do."""

import gc
import logging
import pickle
import threading

import numpy as np
import pytest

import tensorbind as tb
from models import public
from tests.state.models import MERGED, RECURRENT, alone, assert_close
from tests.support.graphs import model, predictor, session
from tests.support.interrupts import at_every_point


def streams_of(source, device="cpu", **settings):
    return tb.Streams(predictor(source, device, **{"state": "auto"} | settings))


def ids(*tokens):
    return {"input_ids": np.array([tokens])}


@pytest.fixture(params=["in place", "swapping", "spelled out", "no query_seqlens"])
def decoder(request, exported, device, monkeypatch):
    path = exported("llama, narrow heads" if request.param == "spelled out" else "llama")
    if request.param == "no query_seqlens":
        monkeypatch.setattr("tensorbind.runtime.rewriting._QUERY_LENGTHS", (99, 0))
    # As bytes, so that no rewrite comes from the cache.
    streams = streams_of(path.read_bytes(), device, passes=request.param != "swapping" and "auto")
    assert streams._plan.in_place == (request.param != "swapping")
    return path, streams


def test_streams_join_fork_rewind_and_leave_at_any_step(decoder):
    (path, streams), random, texts = decoder, np.random.default_rng(0), {}
    plain = session(path)
    assert streams.batching_obstacle() is None
    for _ in range(25):
        texts[streams.open()] = []
        some = list(texts)[random.integers(len(texts))]
        match random.integers(4):
            case 0 if len(texts) > 1:
                some.close()
                del texts[some]
            case 1:
                texts[some.fork()] = list(texts[some])
            case 2:
                del texts[some][len(texts[some]) // 2 :]
                some.truncate(len(texts[some]))
        stepping = [stream for stream in list(texts)[-8:] if random.random() < 0.7]
        new = {s: random.integers(0, 100, random.choice([1, 1, 1, 3, 40])).tolist() for s in stepping}
        results = streams.step({stream: ids(*tokens) for stream, tokens in new.items()})
        assert list(results) == stepping
        for stream, tokens in new.items():
            texts[stream] += tokens
            assert_close(results[stream]["logits"][0], alone(plain, texts[stream])[-len(tokens) :])
    assert [stream.length() for stream in texts] == [len(text) for text in texts.values()]


def test_uneven_float16_streams_share_the_fused_kernel(exported, device):
    path, texts = exported("llama", half=True), [[1, 2, 3, 4, 5, 6, 7], [8, 9, 10, 11, 12], [*range(13, 18)]]
    streams = streams_of(path, device)
    rows = [streams.open() for _ in texts]
    for part in slice(-4), slice(-4, -2), slice(-2, -1), slice(-1, None):
        results = streams.step({stream: ids(*text[part]) for stream, text in zip(rows, texts, strict=True)})
    assert (streams._plan.in_place, streams._plan.reads_unused) == (True, False)
    assert_close(
        [each["logits"][0, 0] for each in results.values()], [alone(path, t)[-1] for t in texts], 3e-2
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_streams_values_reach_neither_its_neighbour_nor_its_heir(decoder, poison):
    path, streams = decoder
    good, bad = streams.open(), streams.open()
    streams.step({good: ids(1, 2), bad: ids(*range(20))})
    bad.set_state({name: np.full_like(array, poison) for name, array in bad.get_state().items()})
    results = streams.step({good: ids(3), bad: ids(3)})
    assert np.isnan(results[bad]["logits"]).all()
    assert_close(results[good]["logits"][0, 0], alone(path, [1, 2, 3])[-1])
    bad.close()
    heir = streams.open()
    for token in 4, 5:
        results = streams.step({good: ids(token), heir: ids(token)})
    assert_close(results[heir]["logits"][0, 0], alone(path, [4, 5])[-1])


def test_a_step_that_fails_changes_no_stream(exported):
    streams = streams_of(exported("gpt2"))
    first, second = streams.open(), streams.open()
    streams.step({first: ids(1, 2), second: ids(3)})
    for wrong, error in [
        (ids(1000), tb.RunError),
        (ids(1, 1000), tb.RunError),
        (ids(*[1] * 200), tb.ShapeError),
        ({"input_ids": [[1], [2]]}, tb.ShapeError),
        ({"ids": [[1]]}, tb.UnknownNameError),
        ({}, tb.NotReadyError),
        ([[1]], tb.ArgumentError),
    ]:
        with pytest.raises(error):
            streams.step({first: ids(9), second: wrong})
    results = streams.step({first: ids(4), second: ids(4)})
    for stream, text in (first, [1, 2, 4]), (second, [3, 4]):
        assert_close(results[stream]["logits"][0, 0], alone(exported("gpt2"), text)[-1])


def test_a_cancelled_or_late_step_changes_no_stream():
    streams = streams_of(
        """(int64 steps, float[n, 1] state_in) => (float[n, 1] y, float[n, 1] state_out) {
        y = Loop(steps, "", state_in) <
          body = step (int64 i, bool go, float[n, 1] v) => (bool on, float[n, 1] w) {
            one = Constant<value = float[1] {1}>()
            on = Identity(go)
            w = Add(v, one)
        }>
        state_out = Identity(y)
    }""",
        state={"state_out": {"input": "state_in", "shape": [1, 1]}},
    )
    quick, slow = streams.open(), streams.open()
    both = {quick: {"steps": 2}, slow: {"steps": 10**12}}
    with pytest.raises(tb.RunTimeoutError):
        streams.step(both, timeout=0.05)
    timer = threading.Timer(0.2, streams.cancel)
    timer.start()
    with pytest.raises(tb.RunCancelledError):
        streams.step(both)
    timer.join()
    assert streams.step({quick: {"steps": 1}})[quick]["y"].item() == 1


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("passes", ["auto", False])
def test_an_interrupted_step_is_taken_by_every_stream_or_by_none(exported, passes):
    streams, plain = streams_of(exported("llama"), passes=passes), session(exported("llama"))
    before, after = (
        [alone(plain, text)[-1] for text in texts]
        for texts in [([1, 2, 7], [1, 7]), ([1, 2, 5, 7], [1, 6, 7])]
    )

    def prepare():
        first = streams.open()
        streams.step({first: ids(1, 2)})
        second = first.fork()
        second.truncate(1)
        return first, second

    def check(pair):
        expected = before if pair[0].length() == 2 else after
        results = streams.step(dict.fromkeys(pair, ids(7)))
        assert_close([each["logits"][0, 0] for each in results.values()], expected)
        for stream in pair:
            stream.close()

    at_every_point(prepare, lambda pair: streams.step({pair[0]: ids(5), pair[1]: ids(6)}), check)


def test_the_cache_stays_within_one_and_a_half_times_its_rows_and_is_used_again(exported):
    streams = streams_of(exported("llama"))
    store = streams._model.stepper.store
    rows = [streams.open() for _ in range(8)]
    streams.step(dict.fromkeys(rows, ids(*range(70))))
    for turn in range(150):
        if turn % 30 == 29:
            rows.pop().close()
        streams.step(dict.fromkeys(rows, ids(1)))
        assert store._block.size * store._block.length <= 1.5 * len(rows) * rows[0].length()
    block = store._block
    for _ in range(20):
        rows[-1] = streams.open()  # Dropping a stream closes it.
        streams.step({rows[-1]: ids(1, 2)})
    assert (store._block, len(streams)) == (block, len(rows))


def test_silero_streams_have_their_batch_on_the_second_axis():
    streams, plain = streams_of(public.silero_vad(), threads=1), session(public.silero_vad())
    assert streams.batching_obstacle() is None
    random, states = np.random.default_rng(0), {}
    for turn in range(10):
        states[streams.open()] = np.zeros((2, 1, 128), np.float32)
        rates = {stream: random.choice([8000, 16000]) for stream in list(states)[turn // 3 :]}
        feeds = {
            stream: {
                "input": random.normal(0, 0.3, (1, rate * 576 // 16000)).astype(np.float32),
                "sr": np.array(rate),
            }
            for stream, rate in rates.items()
        }
        for stream, outputs in streams.step(feeds).items():
            expected, states[stream] = plain.run(None, feeds[stream] | {"state": states[stream]})
            assert list(outputs) == ["output"]
            assert outputs["output"].base is None
            assert_close(outputs["output"], expected)


@pytest.mark.parametrize("state", ["auto", {"q": "p"}])
def test_inputs_may_have_their_batch_on_any_axis(state):
    streams, x = streams_of(RECURRENT, state=state), np.random.default_rng(0).random((4, 3, 3), np.float32)
    rows = [streams.open() for _ in range(3)]
    for time in range(4):
        results = streams.step({s: {"x": x[time : time + 1, row : row + 1]} for row, s in enumerate(rows)})
    expected = session(RECURRENT).run(["y"], {"x": x, "p": np.zeros((1, 3, 4), np.float32)})[0]
    assert_close(np.concatenate([each["y"] for each in results.values()], 2), expected[-1:])
    assert streams.batching_obstacle() is None


def test_encoders_outputs_of_different_lengths_are_held(device):
    streams, token = streams_of(MERGED, device), {"token": np.ones((1, 1, 1, 1))}
    rows = [streams.open() for _ in range(3)]
    streams.step(
        {s: token | {"encoded": np.ones((1, 1, n, 1))} for s, n in zip(rows, (2, 5, 2), strict=True)}
    )
    streams.step({rows[0]: token})
    assert [each["logits"].item() for each in streams.step(dict.fromkeys(rows, token)).values()] == [7, 12, 6]


def test_a_model_that_mixes_rows_steps_them_one_by_one_and_says_so(caplog):
    text = """(float[n, 2] x, float[n, 2] state_in) => (float[n, 2] y, float[n, 2] state_out) {
        state_out = Add(state_in, x)
        y = Softmax<axis = 0>(state_out)
    }"""
    with caplog.at_level(logging.WARNING, "tensorbind"):
        streams = streams_of(text)
    assert "one by one, because its Softmax node may mix rows" in caplog.text
    results = streams.step({streams.open(): {"x": [[n, n]]} for n in range(3)})
    assert [each["y"].tolist() for each in results.values()] == [[[1, 1]]] * 3


def test_misuse_is_named():
    streams, other = streams_of(RECURRENT), streams_of(RECURRENT)
    with streams.open() as closed:
        pass
    feed = {"x": np.zeros((1, 1, 3), np.float32)}
    with pytest.raises(tb.ClosedError, match="Open another"):
        streams.step({closed: feed})
    with pytest.raises(tb.ArgumentError, match="not one of these streams"):
        streams.step({other.open(): feed})
    with pytest.raises(tb.UsageError, match="get_state"):
        pickle.dumps(streams.open())
    with pytest.raises(tb.ShapeError, match="one row"):
        streams.open().set_state({"p": np.zeros((1, 2, 4), np.float32)})
    with pytest.raises(tb.ConfigError, match="state='auto'"):
        tb.Streams(model("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    gc.collect()
    assert (len(streams), streams.step({})) == (0, {})
    stream = streams.open()
    streams.close()
    with pytest.raises(tb.ClosedError):
        streams.step({stream: feed})
