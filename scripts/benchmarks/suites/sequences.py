"""64 served voice streams, beside the server of the last release, which runs one step at a time.

Silero VAD has one thread, and each request is one chunk of 32 ms, in binary. wrk goes round 64 open
sequences on 64 connections. Both servers first hear the same chunks, and their answers must agree. They then
take turns of three seconds, and each figure is the median of five rounds. The last release is taken from
the repository's history.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.http

import tensorbind as tb
from scripts.benchmarks.measure import Report
from scripts.benchmarks.serving import load
from scripts.benchmarks.workloads import WORKLOADS
from tests.serving import clients, zoo
from tests.serving.processes import ServerProcess

RELEASE = "22d00c2"
STREAMS, SECONDS = 64, 3
PATH = "/v2/models/voice/infer"


def run(report: Report) -> None:
    silero = WORKLOADS["silero"]()
    with tempfile.TemporaryDirectory() as scratch:
        folder, root = Path(scratch), Path(tb.__file__).parents[2]
        archive = subprocess.check_output(["git", "archive", RELEASE, "sdk"], cwd=root)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        config = f"model = '{silero.model}'\nthreads = 1\n[state]\nstateN = 'state'\n"
        source = zoo.write(folder, {"voice.toml": config}) / "voice.toml"
        with (
            ServerProcess(source) as ours,
            ServerProcess(source, environment=os.environ | {"PYTHONPATH": str(folder / "sdk")}) as released,
        ):
            servers = {"tensorbind": ours, "last release": released}
            first, later = (
                [_step(silero.feed["input"], number, start) for number in range(1, STREAMS + 1)]
                for start in (True, False)
            )
            heard = [
                [clients.binary_part(clients.call(server, PATH, *step)) for step in first + later]
                for server in servers.values()
            ]
            np.testing.assert_allclose(*heard, atol=1e-5)
            requests = [clients.on_the_wire(PATH, *step) for step in later]
            readings = load.in_turns(
                {
                    name: partial(load.over_http, server.http_address(), requests, STREAMS, SECONDS)
                    for name, server in servers.items()
                }
            )
    rates = {name: reading.per_second for name, reading in readings.items()}
    report.add(
        "Silero VAD, 64 served streams",
        "throughput over the last release's",
        rates["tensorbind"] / rates["last release"],
        at_least=1.5,
        unit="chunks/s",
        readings=rates,
    )


def _step(chunk: np.ndarray, number: int, start: bool) -> tuple[bytes, dict[str, str]]:
    inputs = [
        tritonclient.http.InferInput("input", chunk.shape, "FP32").set_data_from_numpy(chunk / number),
        tritonclient.http.InferInput("sr", [], "INT64").set_data_from_numpy(np.array(16_000)),
    ]
    body, length = tritonclient.http.InferenceServerClient.generate_request_body(
        inputs, sequence_id=number, sequence_start=start
    )
    return body, {"Inference-Header-Content-Length": str(length)}
