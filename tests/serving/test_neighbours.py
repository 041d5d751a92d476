"""The server beside an application that hosts it, and under clients that keep their connections alive."""

import logging
import socket

from tests.serving import zoo
from tests.serving.clients import X, call, json_request

_SETTINGS, _PING, _GOAWAY, _ACK = 4, 6, 7, 1


def test_uvicorns_logs_and_settings_stay_the_applications(serve, caplog, monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "")
    names = ["uvicorn.access", "uvicorn.error"]
    for name in names:
        caplog.set_level(logging.INFO, name)
    server = serve({"m.onnx": zoo.scale()})
    assert call(server, "/v2/models/m/infer", json_request({"x": X})).status == 200
    for name in names:
        logging.getLogger(name).info("the application's")
    server.close()
    logged = [(record.name, record.message) for record in caplog.records if record.name in names]
    assert logged == [(name, "the application's") for name in names]


def frame(kind, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind]) + bytes(5) + payload


def test_a_grpc_client_may_ping_as_often_as_it_likes(serve):
    host, port = serve({"m.onnx": zoo.scale()}).grpc_address().split(":")
    with socket.create_connection((host, port), 30) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(_SETTINGS))
        for _ in range(10):
            connection.sendall(frame(_PING, bytes(8)))
            while True:
                head = stream.read(9)
                stream.read(int.from_bytes(head[:3]))
                assert head[3] != _GOAWAY
                if (head[3], head[4]) == (_PING, _ACK):
                    break
