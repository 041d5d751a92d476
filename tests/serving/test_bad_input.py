import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tests.serving import zoo
from tests.serving.clients import (
    Client,
    X,
    binary_part,
    binary_request,
    call,
    connect,
    json_request,
    metric,
    on_the_wire,
    read_answer,
    wait_until,
)

INFER = "/v2/models/scale/infer"
LENGTH = "Inference-Header-Content-Length"
INTERNALS = re.compile(r"Traceback|\.py\b|\.cc\b|onnxruntime|/tmp|0x[0-9a-f]{6}")
SCALE = {"scale.onnx": zoo.scale()}
LONG = np.arange(400_000, dtype=np.float32).reshape(-1, 4)


def changed(**members):
    request = json_request({"x": X})
    request["inputs"][0].update(members)
    return request


def assert_refused(answer, status, complaint):
    assert (answer.status, list(answer.json())) == (status, ["error"])
    assert complaint in answer.json()["error"]
    assert not INTERNALS.search(answer.json()["error"])
    assert len(answer.body) < 1000


@pytest.mark.parametrize(
    ("model", "arrays", "outputs", "code", "complaint"),
    [
        ("scael", {"x": X}, None, "404 NOT_FOUND", "Did you mean 'scale'"),
        ("scale", {"X": X}, None, "400 INVALID_ARGUMENT", "Did you mean 'x'"),
        ("scale", {"x": X}, ["z"], "400 INVALID_ARGUMENT", "no output 'z'"),
        ("scale", {"x": X}, ["y", "y"], "400 INVALID_ARGUMENT", "twice"),
        (
            "scale",
            {"x": X.astype(np.float64)},
            None,
            "400 INVALID_ARGUMENT",
            "takes FP32, but it came as FP64",
        ),
        ("scale", {"x": X.T}, None, "400 INVALID_ARGUMENT", "takes shape [-1, 4]"),
        ("scale", {"x": X[0]}, None, "400 INVALID_ARGUMENT", "came with [4]"),
        ("two", {"a": X.astype(np.int32)}, None, "400 INVALID_ARGUMENT", "lacks these inputs: 'b'"),
        ("lookup", {"ids": np.array([99])}, None, "400 INVALID_ARGUMENT", "could not run on these inputs"),
        ("text", {"in_x": np.array([b"\xff"], object)}, None, "400 INVALID_ARGUMENT", "not UTF-8"),
        ("encoder", {"ids": np.array([[1, 2]])}, None, "400 INVALID_ARGUMENT", "Pack the sequences"),
    ],
)
def test_a_request_that_does_not_fit_the_model_is_told_why(client, model, arrays, outputs, code, complaint):
    with pytest.raises(InferenceServerException, match=re.escape(complaint)) as refusal:
        client.run(model, arrays, outputs)
    assert refusal.value.status().removeprefix("StatusCode.") in code.split()
    assert not INTERNALS.search(refusal.value.message())


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "must be an object"),
        (b'{"inputs": "\xff"}', 400, "not valid JSON"),
        (b'{"inputs":' + b"[" * 100_000, 400, "max_json_depth"),
        ({}, 400, "inputs must be an array"),
        ({"inputs": [{}] * 2000}, 400, "max_tensors"),
        (json_request({"x": X}, outputs=[{"name": "y"}] * 2000), 400, "max_tensors"),
        ({"inputs": json_request({"x": X})["inputs"] * 2}, 400, "given twice"),
        (json_request({"x": X}, id=5), 400, "id must be a string"),
        (
            json_request({"x": X}, parameters={"priority": [1]}),
            400,
            "must be a string, a number or a boolean",
        ),
        (json_request({"x": X}, parameters={"sequence_start": True}), 400, "need a sequence_id"),
        (changed(name="n" * 100_000), 400, "no input"),
        (changed(datatype="float32"), 400, "unknown datatype"),
        (changed(shape=[-2, -4]), 400, "whole numbers from 0 up"),
        (changed(shape=[2**62, 4]), 413, "max_request_bytes"),
        (changed(shape=[0, 2**40], data=[]), 413, "max_request_bytes"),
        (changed(shape=[1] * 100), 400, "100 axes"),
        (changed(data=[1, 2]), 400, "takes 8 values"),
        (changed(data=X.T.tolist()), 400, "nested as [4, 2]"),
        (changed(data=["1"] * 8), 400, "must be numbers"),
        (changed(data=[None] * 8), 400, "must be numbers"),
        (changed(data=[1e300] * 8), 400, "does not fit FP32"),
        (changed(datatype="INT8", data=[300] * 8), 400, "does not fit INT8"),
        (changed(datatype="INT32", data=[1.5] * 8), 400, "whole"),
        (changed(parameters={"binary_data_size": 32}), 400, "exactly one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused_in_the_protocols_form(server, body, status, complaint):
    assert_refused(call(server, INFER, body), status, complaint)


@pytest.mark.parametrize(
    ("length", "complaint"),
    [
        ("9999", "but the body has"),
        ("10", "not valid JSON"),
        ("-1", "count of bytes"),
        ("9" * 30, "count of bytes"),
    ],
)
def test_a_lying_length_header_is_refused(server, length, complaint):
    assert_refused(call(server, INFER, binary_request("x", X)[0], {LENGTH: length}), 400, complaint)


def test_binary_data_must_be_all_there_and_no_more(server):
    body, headers = binary_request("x", X)
    assert_refused(call(server, INFER, body[:-1], headers), 400, "only 31 bytes are left")
    assert_refused(call(server, INFER, body + b"!", headers), 400, "1 bytes that no input's")
    assert_refused(call(server, INFER, body[-31:], {LENGTH: "0"}), 400, "came with 31")


def test_bad_compression_is_refused(serve):
    server = serve(SCALE, limits={"max_request_bytes": "1MiB"})
    bomb, zipped = gzip.compress(bytes(20 << 20)), {"Content-Encoding": "gzip"}
    assert_refused(call(server, INFER, bomb, zipped), 413, "inflates past max_request_bytes")
    assert_refused(call(server, INFER, bomb[:100], zipped), 400, "cut short")
    assert_refused(call(server, INFER, b"{}{}", zipped), 400, "not valid gzip")
    assert_refused(call(server, INFER, b"{}", {"Content-Encoding": "br"}), 415, "only gzip and deflate")


def test_grpc_refuses_large_messages_even_when_compressed(serve):
    with Client("grpc", serve(SCALE, limits={"max_request_bytes": "1MiB"})) as client:
        for coding in (None, "gzip"):
            with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
                client.run("scale", {"x": LONG * 0}, compression_algorithm=coding)


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    with connect(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(on_the_wire(INFER, b"", {"Content-Length": 1 << 40}))
        assert_refused(read_answer(stream), 413, "max_request_bytes")


def test_a_chunked_body_is_read_and_limited(serve):
    server = serve(SCALE, limits={"max_request_bytes": 1000})
    body, headers = binary_request("x", X)
    assert_array_equal(binary_part(call(server, INFER, iter([body[:50], body[50:]]), headers)), X.ravel() * 2)
    assert_refused(call(server, INFER, iter([b" " * 600] * 2)), 413, "max_request_bytes")


def test_routes_and_methods_that_do_not_exist_are_refused(server):
    assert_refused(call(server, "/v1/models/scale:predict", {}), 404, "no route")
    assert_refused(call(server, INFER), 405, "takes POST")
    assert_refused(call(server, "/v2/repository/index", b"", {"Origin": "null"}), 403, "web page")


@pytest.mark.parametrize(
    ("sent", "status", "complaint"),
    [
        (b"hello\r\n\r\n", 400, "not valid HTTP"),
        (b"GET /v2 HTTP/1.1\r\nA: " + b"a" * 70_000, 431, "max_header_bytes"),
    ],
    ids=["garbage", "long headers"],
)
def test_what_is_not_http_is_refused(server, sent, status, complaint):
    with connect(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(sent)
        assert_refused(read_answer(stream), status, complaint)


def test_what_is_not_protobuf_is_refused(server):
    with grpc.insecure_channel(server.grpc_address()) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("piece", [997, 70_001, 1 << 30])
def test_long_short_and_refused_requests_share_a_connection(server, piece):
    inputs = [LONG, X, LONG[:5000], LONG[:6000], X]
    paths = [INFER, INFER, "/nowhere", INFER, INFER]
    sent = b"".join(on_the_wire(path, *binary_request("x", x)) for path, x in zip(paths, inputs, strict=True))
    with connect(server) as connection, connection.makefile("rb") as stream:
        for start in range(0, len(sent), piece):
            connection.sendall(sent[start : start + piece])
        for path, x in zip(paths, inputs, strict=True):
            answer = read_answer(stream)
            if path == INFER:
                assert_array_equal(binary_part(answer), x.ravel() * 2)
            else:
                assert answer.status == 404


def test_a_client_may_wait_to_be_asked_for_its_body(server):
    body, headers = binary_request("x", LONG)
    with connect(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(
            on_the_wire(INFER, b"", {**headers, "Content-Length": len(body), "Expect": "100-continue"})
        )
        assert read_answer(stream).status == 100
        connection.sendall(body)
        assert_array_equal(binary_part(read_answer(stream)), LONG.ravel() * 2)


@pytest.mark.parametrize("offered", ["h2c", "websocket", "TLS/1.2, other"])
@pytest.mark.parametrize("x", [X, LONG], ids=["short", "long"])
def test_an_offer_of_another_protocol_is_ignored(server, offered, x):
    body, headers = binary_request("x", x)
    request = on_the_wire(INFER, body, {**headers, "Connection": "keep-alive, Upgrade", "Upgrade": offered})
    with connect(server) as connection, connection.makefile("rb") as stream, ThreadPoolExecutor(1) as threads:
        connection.sendall(request[: -len(body) - 5])
        assert call(server, INFER, json_request({"x": X})).status == 200  # So the first part has been read.
        threads.submit(connection.sendall, request[-len(body) - 5 :] + 2 * request)
        for _ in range(3):
            assert_array_equal(binary_part(read_answer(stream)), x.ravel() * 2)


def test_a_request_for_a_tunnel_is_refused(server):
    with connect(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"CONNECT /v2 HTTP/1.1\r\n\r\n")
        assert read_answer(stream).status == 400


def test_slow_clients_are_dropped_and_hold_nothing(serve):
    server = serve(SCALE, limits={"client_seconds": 0.3})
    short, long = (on_the_wire(INFER, *binary_request("x", x)) for x in (X, LONG))
    with connect(server) as silent, connect(server) as in_headers, connect(server) as a, connect(server) as b:
        in_headers.sendall(short[:30])
        for in_body, request in ((a, short), (b, long)):
            in_body.sendall(request[:-5])
        assert silent.recv(1) == in_headers.recv(1) == b""
        for in_body in (a, b):
            with in_body.makefile("rb") as stream:
                assert_refused(read_answer(stream), 408, "client_seconds")
    wait_until(lambda: metric(server, "tensorbind_pending_bytes") == 0)


def test_connections_are_bounded(serve):
    server = serve(SCALE, limits={"max_connections": 2})
    with connect(server), connect(server), connect(server) as third, third.makefile("rb") as stream:
        assert_refused(read_answer(stream), 503, "max_connections")


def test_the_bytes_of_all_requests_are_bounded(gate, serve):
    server = serve(SCALE, limits={"max_request_bytes": 200, "max_pending_bytes": 200})
    body = json.dumps(json_request({"x": X})).encode()
    first = gate.queue(server, call, server, INFER, body)
    assert_refused(call(server, INFER, body), 503, "max_pending_bytes")
    gate.opened.set()
    assert first.result().status == 200


def test_a_client_that_reads_no_answers_is_dropped(serve):
    server = serve(SCALE, limits={"client_seconds": 0.3})
    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(on_the_wire(INFER, *binary_request("x", LONG[:3000])) * 2000)
    wait_until(lambda: metric(server, "tensorbind_pending_bytes") == 0)


def test_an_endless_trailer_is_cut_off(serve):
    head = f"POST {INFER} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: ".encode()
    with (
        connect(serve(SCALE, limits={"max_request_bytes": 1000})) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(head + b"a" * (64 << 20))
