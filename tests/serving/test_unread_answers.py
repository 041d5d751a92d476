"""Clients that never read hold no more than max_pending_bytes."""

import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest

from tests.serving.clients import (
    SERVICE,
    Client,
    call,
    connect,
    deaf_channel,
    grpc_request,
    json_request,
    metric,
    on_the_wire,
    wait_until,
)
from tests.support import graphs

MIB = 1 << 20
GROW = graphs.model("(int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }")
LIMITS = {"max_pending_bytes": 40 * MIB, "max_request_bytes": MIB}
LARGE, SMALL = {"n": np.array([12 * MIB // 4])}, {"n": np.array([1])}


def held(server):
    return metric(server, "tensorbind_pending_bytes") // MIB


def test_over_http(serve):
    server = serve({"m.onnx": GROW}, limits=LIMITS)
    request = on_the_wire("/v2/models/m/infer", LARGE["n"].tobytes(), {"Inference-Header-Content-Length": 0})
    with ExitStack() as stack:
        statuses = []
        for _ in range(5):
            client = stack.enter_context(connect(server))
            client.sendall(request)
            statuses.append(int(client.recv(12, socket.MSG_WAITALL)[9:]))
        assert (statuses, held(server)) == ([200, 200, 200, 503, 503], 36)
        assert call(server, "/v2/models/m/infer", json_request(SMALL)).status == 200
    wait_until(lambda: metric(server, "tensorbind_pending_bytes") == 0)


@pytest.mark.parametrize("streamed", [False, True])
def test_over_grpc_one_connection_leaves_room_for_the_others(serve, streamed):
    server, message, done = (
        serve({"m.onnx": GROW}, limits=LIMITS),
        grpc_request("m", LARGE),
        threading.Event(),
    )

    def requests():
        yield from [message] * 5
        done.wait(60)

    with deaf_channel(server) as channel, Client("grpc", server) as honest:
        if streamed:
            calls = [channel.stream_stream(f"{SERVICE}/ModelStreamInfer")(requests())]
        else:
            calls = [channel.unary_stream(f"{SERVICE}/ModelInfer")(message) for _ in range(5)]
        wait_until(lambda: metric(server, "tensorbind_errors_total", reason="unavailable") == 4)
        assert held(server) == 12
        assert honest.run("m", LARGE)["y"].nbytes == 12 * MIB
        for each in calls:
            each.cancel()
        done.set()
    wait_until(lambda: metric(server, "tensorbind_pending_bytes") == 0)


def test_one_answer_may_be_larger_than_the_limit(serve, protocol):
    with Client(protocol, serve({"m.onnx": GROW}, limits=LIMITS | {"max_pending_bytes": MIB})) as client:
        assert client.run("m", LARGE)["y"].nbytes == 12 * MIB
