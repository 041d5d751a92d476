"""Sequences on Streams: their steps share runs, and their state stays with the model."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tensorbind.predictor import Predictor
from tensorbind.streams import Stream
from tests.serving.clients import Client, metric
from tests.state import models
from tests.support import decoders, graphs

TABLE = np.float32([1, 10, 100, np.nan, np.inf])
TOTAL = graphs.model(
    """(int64[batch] id, float[batch] before) => (float[batch] y, float[batch] total) {
    step = Gather(table, id) total = Add(before, step) y = Neg(total) }""",
    table=TABLE,
)
AUTO = 'model = "model.onnx"\nstate = "auto"\n'


def files(model=TOTAL, settings='model = "model.onnx"\nstate = { total = "before" }'):
    return {"m/model.onnx": model, "m/tensorbind.toml": settings}


def step(client, sequence, *ids, start=False):
    return -client.run("m", {"id": np.array(ids)}, sequence_id=sequence, sequence_start=start)["y"]


def test_waiting_steps_share_a_run_and_none_changes_another(device, gate, serve, monkeypatch):
    for holder in Predictor, Stream:
        monkeypatch.delattr(holder, "get_state")
    server = serve(files(), device=device)
    with Client("grpc", server) as client:
        first = [gate.queue(server, step, client, n + 1, n, start=True) for n in range(5)]
        gate.opened.set()
        assert_array_equal([future.result()[0] for future in first], TABLE)
        assert metric(server, "tensorbind_runs_total") == 2
        if device != "cpu":  # CUDA's Gather does not refuse an index.
            assert_array_equal([step(client, n + 1, 0)[0] for n in range(5)], TABLE + 1)
            return
        gate.opened.clear()
        second = [
            gate.queue(server, step, client, n, row) for n, row in {5: 0, 4: 0, 3: 0, 2: 99, 1: 1}.items()
        ]
        gate.opened.set()
        assert "could not run" in str(second.pop(3).exception())
        assert_array_equal([future.result()[0] for future in second], [np.inf, np.nan, 101, 11])
        assert step(client, 2, 0) == 11


@pytest.mark.parametrize("reason", ["mix rows", "batching is off"])
def test_steps_that_may_not_be_joined_run_alone(gate, serve, reason):
    body = "step = Gather(table, id) sum = ReduceSum(step) total = Add(before, sum) y = Neg(total)"
    signature = "(int64[batch] id, float[batch] before) => (float[batch] y, float[batch] total)"
    mixing = graphs.model(f"{signature} {{ {body} }}", table=TABLE)
    server = serve(files(mixing)) if reason == "mix rows" else serve(files(), batching="off")
    with Client("grpc", server) as client:
        assert (
            reason in client.plain("get_model_config", "m")["parameters"]["batching_obstacle"]["string_value"]
        )
        futures = [gate.queue(server, step, client, n + 1, n, start=True) for n in range(3)]
        gate.opened.set()
        assert [future.result()[0] for future in futures] == [1, 10, 100]
    assert list(map(len, gate.batches)) == [1, 1, 1]


def test_a_sequence_may_have_several_rows(serve):
    with Client("http", serve(files())) as client:
        step(client, 1, 0, 1, start=True)
        step(client, 2, 2, start=True)
        assert step(client, 1, 1, 2).tolist() == [11, 110]
        for sequence, ids in (1, [0]), (2, [0, 0]):
            with pytest.raises(InferenceServerException, match=r"\[400\]"):
                step(client, sequence, *ids)
        assert [step(client, 1, 0, 0).tolist(), step(client, 2, 0).tolist()] == [[12, 111], [101]]


def test_steps_may_differ_in_length(serve):
    model = graphs.model("""(float[n] x, float[1] before) => (float[n] y, float[1] total) {
        y = Add(x, before) sum = ReduceSum(x) total = Add(before, sum) }""")
    with Client("http", serve(files(model))) as client:
        results = [
            client.run("m", {"x": np.ones(size, np.float32)}, sequence_id=1, sequence_start=not index)["y"]
            for index, size in enumerate([1, 3, 1])
        ]
    assert [each.tolist() for each in results] == [[1], [2, 2, 2], [5]]


def test_state_that_is_listed_is_an_output_and_an_answer_that_fails_changes_nothing(serve):
    listed = {"m/config.pbtxt": 'output { name: "total" } output { name: "y" }'}
    with Client("http", serve(files() | listed)) as client:
        step(client, 1, 1, start=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tensorbind.serving.scheduling.answers.Answers.wire", None)
            with pytest.raises(InferenceServerException, match=r"\[500\]"):
                step(client, 1, 2)
        assert client.run("m", {"id": np.array([0])}, sequence_id=1)["total"].tolist() == [11]


def test_a_merged_decoder_takes_the_encoders_output_in_its_first_step_only(serve):
    one = np.ones((1, 1, 1, 1), np.float32)
    with Client("grpc", serve(files(models.MERGED, AUTO))) as client:
        first = client.run("m", {"token": one, "encoded": 5 * one}, sequence_id=1, sequence_start=True)
        assert first["logits"].item() == 11
        assert client.run("m", {"token": 2 * one}, sequence_id=1)["logits"].item() == 13


@pytest.mark.slow
def test_caches_of_any_lengths_share_runs_within_max_state_bytes(gate, serve, tmp_path_factory):
    path = decoders.export("llama", tmp_path_factory.mktemp("decoder") / "model.onnx")
    token_bytes = 2 * 2 * 2 * 8 * 4
    server = serve(files(path.read_bytes(), AUTO), limits={"max_state_bytes": 4 * 20 * token_bytes})
    texts = {1: [5], 2: [6, 7, 8], 3: list(range(19)), 4: [9, 9]}

    def send(sequence, tokens, **options):
        return client.run("m", {"input_ids": np.array([tokens])}, sequence_id=sequence, **options)["logits"]

    with Client("grpc", server) as client:
        gate.opened.set()
        for sequence, tokens in texts.items():
            send(sequence, tokens, sequence_start=True)
        gate.opened.clear()
        futures = [gate.queue(server, send, sequence, [3]) for sequence in texts]
        gate.opened.set()
        for tokens, future in zip(texts.values(), futures, strict=True):
            models.assert_close(future.result()[0, -1], models.alone(path.read_bytes(), [*tokens, 3])[-1])
        assert len(gate.batches[-1]) == 3
        for sequence in 3, 5:
            with pytest.raises(InferenceServerException, match="max_state_bytes"):
                send(sequence, [4], sequence_start=sequence == 5)
        send(1, [4], sequence_end=True)
        models.assert_close(send(3, [4])[0, -1], models.alone(path.read_bytes(), [*texts[3], 3, 4])[-1])
        send(3, list(range(5)))
        send(3, [4], sequence_end=True)
