"""Tensors that arrive in pieces and are copied once, into the model's input."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.pieces import Pieces, Scattered
from tensorbind.serving.scheduling import inline
from tests.serving import zoo
from tests.serving.clients import Client, call, json_request
from tests.serving.test_batching import ENCODER, gathered

WIDTH = 100_000


@pytest.fixture
def copies(monkeypatch):
    """The sizes of the copies out of pieces. Joining a tensor anywhere else fails its request."""
    sizes, copy_to, join = [], Pieces.copy_to, Pieces.__bytes__

    def join_if_short(self):
        assert len(self) < 1024
        return join(self)

    monkeypatch.setattr(Pieces, "copy_to", lambda self, to: sizes.append(len(self)) or copy_to(self, to))
    monkeypatch.setattr(Pieces, "__bytes__", join_if_short)
    monkeypatch.setattr(Scattered, "__array__", lambda *_, **__: 1 / 0)
    return sizes


def test_any_slice_of_any_pieces_has_the_bytes_of_the_whole():
    random = np.random.default_rng(0)
    parts, pieces = [random.bytes(size) for size in random.choice([0, 1, 7, 511, 512, 3000], 40)], Pieces()
    for part in parts:
        pieces.append(part)
    whole = b"".join(parts)
    for start, stop in random.integers(0, len(whole) + 50, (300, 2)).tolist():
        cut = pieces[start:stop][3:]
        assert bytes(cut) == whole[start:stop][3:]
        assert np.asarray(Scattered(cut, (len(cut),), np.dtype(np.uint8))).tobytes() == bytes(cut)


def test_a_batch_copies_each_large_tensor_once(device, copies, gate, serve):
    server = serve({"m.onnx": zoo.scale(shape=("batch", WIDTH))}, device=device)
    inputs = [np.random.default_rng(n).random((rows, WIDTH), np.float32) for n, rows in enumerate((1, 2, 1))]
    for future, x in zip(gathered(gate, "http", server, [{"x": x} for x in inputs]), inputs, strict=True):
        assert_array_equal(future.result()["y"], x * 2)
    assert gate.batches == [["0"], ["1", "2"]]
    assert copies == [x.nbytes for x in inputs]


def test_long_sequences_are_copied_once_into_a_batch(copies, gate, serve):
    inputs = [np.arange(length) % 3 for length in (20_000, 30_000, 2, 25_000)]
    futures = gathered(gate, "http", serve(ENCODER), [{"ids": ids} for ids in inputs])
    for future, ids in zip(futures, inputs, strict=True):
        assert_array_equal(future.result()["tokens"], zoo.encoded(ids)[0])
    assert gate.batches == [["0"], ["1", "2", "3"]]
    assert copies == [ids.nbytes for ids in inputs if len(ids) > 2]


def test_no_request_sees_the_values_of_an_earlier_one(serve, monkeypatch):
    monkeypatch.setattr(inline, "QUICK_NS", 10**12)
    server, random = serve({"m.onnx": zoo.scale(shape=("batch", "width"))}), np.random.default_rng(0)
    shapes = [(1, WIDTH), (2, WIDTH // 2), (2, WIDTH), (1, 4)]
    with Client("http", server) as http, Client("grpc", server) as grpc:
        for turn in random.integers(0, len(shapes), 80):
            x = random.random(shapes[turn], np.float32)
            assert_array_equal((http if random.random() < 0.8 else grpc).run("m", {"x": x})["y"], x * 2)


def test_a_long_json_answer_is_written_in_parts_with_nothing_lost(server):
    x = np.arange(20_000, dtype=np.float32)
    x[[8191, 19_999]] = np.nan, -np.inf
    answer = call(server, "/v2/models/floats/infer", json_request({"in_x": x}))
    assert_array_equal(answer.json()["outputs"][0]["data"], x)


@pytest.mark.parametrize("model", ["text", "m"])
def test_many_strings_are_packed_once_and_off_the_event_loop(serve, protocol, monkeypatch, model):
    def watched(array):
        loops.append(asyncio._get_running_loop())
        return to_binary(array)

    loops, to_binary = [], tensors.to_binary
    monkeypatch.setattr(tensors, "to_binary", watched)
    step = "text", {"in_x": "in_x"}, {"out_x": "out_x"}
    config = zoo.ensemble({"in_x": "STRING [-1]"}, {"out_x": "STRING [-1]"}, step)
    words = np.array([b"%d" % n for n in range(9000)], object)
    with Client(protocol, serve({"text.onnx": zoo.echo({"x": object}), "m/config.pbtxt": config})) as client:
        assert_array_equal(client.run(model, {"in_x": words})["out_x"], words)
    assert loops == [None]


def test_many_strings_are_read_off_the_event_loop_and_keep_their_turn(server, monkeypatch):
    def watched(shape, encoded):
        on_loop.append(asyncio._get_running_loop() is not None)
        return from_strings(shape, encoded)

    on_loop, from_strings = [], tensors.from_strings
    monkeypatch.setattr(tensors, "from_strings", watched)
    many, one = np.array([b"word"] * 9000, object), np.array([b"w" * 100_000], object)
    with Client("grpc", server) as client, client.stream() as receive:
        assert_array_equal(client.run("text", {"in_x": many})["out_x"], many)
        for words in many, one:
            client.send("text", {"in_x": words})
        for words in many, one:
            assert_array_equal(receive()[2]["out_x"], words)
    assert on_loop == [False, False, True]
