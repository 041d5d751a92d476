"""The server beside KServe 0.21 and MLServer 1.7, all on loopback and sharing the cores with the load.

The peers run onnxruntime's `session.run` in one process, on uvloop, with their logs off. Every server gives
the model one thread. The tiny model scales four numbers, sent as JSON over HTTP; the image model averages
each channel of a float32 [1, 3, 224, 224], sent in binary, which MLServer takes only over gRPC. HTTP load
comes from wrk on 16 connections, and gRPC load from a Python client with 16 calls in flight. Answers are
checked first. The servers then take turns, and each figure is the median of five rounds. "Best" is over
both protocols.

MiniLM gets one sentence in each request from wrk on 32 connections, and answers with every token's vector.
It is compared with one ragged predictor in this process that is given the same 256 sentences, those
of the ragged suite, at once. The server has its default of one instance with all the cores, and then one
instance for each core. Each side works for six seconds in each round.
"""

import json
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

import tensorbind as tb
from models import public
from models.graph import Graph
from scripts.benchmarks.measure import Report
from scripts.benchmarks.serving import load, peer_servers
from scripts.benchmarks.serving.load import Reading
from scripts.benchmarks.suites import ragged
from tests.serving import clients, zoo
from tests.serving.processes import ServerProcess

CONNECTIONS = 16
SECONDS = 2
SENTENCES = 256
SERVED, DIVIDED = "tensorbind served", "tensorbind, divided"


def run(report: Report) -> None:
    tiny, image = (np.random.default_rng(0).random(shape, np.float32) for shape in ((1, 4), (1, 3, 224, 224)))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        folder = Path(scratch)
        for name, model in (("tiny", zoo.scale()), ("image", _channel_means())):
            config = f'model = "../../{name}.onnx"\nthreads = 1\n'
            zoo.write(folder, {f"{name}.onnx": model, f"ours/{name}/tensorbind.toml": config})
        servers = {"tensorbind": running.enter_context(ServerProcess(folder / "ours"))}
        for name in peer_servers.PEERS:
            servers[name] = running.enter_context(peer_servers.started(name, folder, ["tiny", "image"]))
        _compare(report, "Tiny model", _loads(servers, "tiny", tiny, tiny * 2, binary=False), 2.5)
        _compare(report, "602 kB image", _loads(servers, "image", image, image.mean((2, 3)), binary=True), 2)
    _minilm(report)


def _channel_means() -> bytes:
    graph = Graph("image")
    pooled = graph.node("GlobalAveragePool", graph.input("x", np.float32, ["batch", 3, 224, 224]))
    graph.output(graph.node("Flatten", pooled, name="y"), np.float32, ["batch", 3])
    return graph.serialize()


def _loads(
    servers: Mapping[str, ServerProcess], model: str, x: np.ndarray, expected: np.ndarray, *, binary: bool
) -> dict[str, Callable[[], Reading]]:
    """A load for each server and protocol, once its answer has been checked."""
    path, headers = f"/v2/models/{model}/infer", {"Content-Type": "application/json"}
    body, headers = (
        clients.binary_request("x", x)
        if binary
        else (json.dumps(clients.json_request({"x": x})).encode(), headers)
    )
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=x.shape)
    message, loads = request.SerializeToString(), {}
    for name, server in servers.items():
        with grpc.insecure_channel(server.grpc_address()) as channel:
            answer = channel.unary_unary(load.INFER)(message, wait_for_ready=True, timeout=60)
        results = [
            np.frombuffer(
                service_pb2.ModelInferResponse.FromString(answer).raw_output_contents[0], np.float32
            )
        ]
        if not (binary and name == "MLServer"):
            answer = clients.call(server, path, body, headers)
            results.append(clients.binary_part(answer) if binary else answer.json()["outputs"][0]["data"])
            whole = clients.on_the_wire(path, body, headers)
            loads[f"{name} HTTP"] = partial(
                load.over_http, server.http_address(), [whole], CONNECTIONS, SECONDS
            )
        loads[f"{name} gRPC"] = partial(load.over_grpc, server.grpc_address(), message, CONNECTIONS, SECONDS)
        for result in results:
            np.testing.assert_allclose(result, expected.ravel(), rtol=1e-4)
    return loads


def _compare(report: Report, work: str, loads: Mapping[str, Callable[[], Reading]], target: float) -> None:
    readings = load.in_turns(loads)

    def add(measure: str, field: str, unit: str, best: Callable, only: str = "", **goal: float) -> None:
        values = {name: getattr(reading, field) for name, reading in readings.items() if name.endswith(only)}
        ours = best(value for name, value in values.items() if "tensorbind" in name)
        theirs = best(value for name, value in values.items() if "tensorbind" not in name)
        report.add(f"{work}, served", measure, ours / theirs, unit=unit, readings=values, **goal)

    add("best throughput over the best peer's", "per_second", "requests/s", max, at_least=target)
    add("gRPC throughput over the best peer's", "per_second", "requests/s", max, "gRPC", at_least=1.5)
    add("best p50 over the best peer's", "p50_ms", "ms", min)
    add("best p99 over the best peer's", "p99_ms", "ms", min)


def _minilm(report: Report) -> None:
    sentences = ragged.sentences(SENTENCES)
    config, path = tb.Config(public.minilm(), ragged=ragged.RAGGED), "/v2/models/minilm/infer"
    requests = [clients.on_the_wire(path, *clients.binary_request("input_ids", ids)) for ids in sentences]
    with tempfile.TemporaryDirectory() as folder, tb.create_predictor(config) as predictor:

        def offline() -> Reading:
            start, runs = time.perf_counter(), 0
            while time.perf_counter() - start < 3 * SECONDS:
                predictor.get_input_handle("input_ids").copy_from_sequences(sentences)
                predictor.run()
                runs += 1
            elapsed = (time.perf_counter() - start) / runs
            return Reading(SENTENCES / elapsed, elapsed * 1000, elapsed * 1000)

        offline()
        expected = predictor.get_output_handle("last_hidden_state").to_sequences()[0].ravel()
        config.to_file(Path(folder, "minilm.toml"))
        with (
            ServerProcess(Path(folder, "minilm.toml")) as server,
            ServerProcess(Path(folder, "minilm.toml"), "--instances", predictor.threads()) as divided,
        ):
            loads = {"offline": offline}
            for name, each in (SERVED, server), (DIVIDED, divided):
                answer = clients.call(each, path, *clients.binary_request("input_ids", sentences[0]))
                np.testing.assert_allclose(clients.binary_part(answer)[: expected.size], expected, atol=1e-4)
                loads[name] = partial(load.over_http, each.http_address(), requests, 32, 3 * SECONDS)
            readings = load.in_turns(loads)
    work, ours = "MiniLM, one sentence a request", readings[SERVED]
    for name, detail in (SERVED, ""), (DIVIDED, ", an instance for each core"):
        rates = {each: readings[each].per_second for each in (name, "offline")}
        report.add(
            work + detail,
            "throughput over the offline ragged run's",
            rates[name] / rates["offline"],
            at_least=0.85,
            unit="sentences/s",
            readings=rates,
        )
    report.add(
        work,
        "p99 over p50",
        ours.p99_ms / ours.p50_ms,
        unit="ms",
        readings={"p50": ours.p50_ms, "p99": ours.p99_ms},
    )
