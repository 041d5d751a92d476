"""Closed-loop load: each connection sends its next request when the last is answered."""

import asyncio
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import uvloop

from tensorbind.errors import MissingDependencyError
from tests.serving.clients import read_answer

INFER = "/inference.GRPCInferenceService/ModelInfer"
ROUNDS = 5


class Reading(NamedTuple):
    per_second: float
    p50_ms: float
    p99_ms: float


def over_http(address: str, requests: Sequence[bytes], connections: int, seconds: int) -> Reading:
    """Send whole HTTP requests with wrk. Any answer but a success is an error."""
    if not shutil.which("wrk"):
        raise MissingDependencyError("The serving suite needs wrk. Run: apt-get install wrk")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(requests))]
        for path, request in zip(paths, requests, strict=True):
            path.write_bytes(request)
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s"]
        command = [
            "wrk",
            *options,
            "-s",
            Path(__file__).with_suffix(".lua"),
            f"http://{address}",
            "--",
            *paths,
        ]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # wrk leaves requests behind, which must not be worked on during the next contender's turn.
    host, _, port = address.rpartition(":")
    for _ in range(2):
        with socket.create_connection((host, int(port))) as last, last.makefile("rb") as stream:
            last.sendall(requests[0])
            read_answer(stream)
    count, microseconds, failed, p50, p99 = map(float, printed.splitlines()[-1].split())
    if failed or not count:
        raise RuntimeError(f"{failed:g} of {count:g} requests to {address} failed.")
    return Reading(count / microseconds * 1e6, p50 / 1000, p99 / 1000)


def over_grpc(address: str, message: bytes, calls: int, seconds: int) -> Reading:
    """Keep `calls` calls of a serialised ModelInferRequest in flight on one channel."""
    latencies: list[float] = []

    async def call_until(infer: grpc.aio.UnaryUnaryMultiCallable, end: float) -> None:
        while (start := time.perf_counter()) < end:
            await infer(message)
            latencies.append(time.perf_counter() - start)

    async def load() -> float:
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.channel_ready()
            infer, start = channel.unary_unary(INFER), time.perf_counter()
            await asyncio.gather(*(call_until(infer, start + seconds) for _ in range(calls)))
            return time.perf_counter() - start

    elapsed = uvloop.run(load())
    return Reading(len(latencies) / elapsed, *(np.percentile(latencies, [50, 99]) * 1000).tolist())


def in_turns(loads: Mapping[str, Callable[[], Reading]]) -> dict[str, Reading]:
    rounds = [{name: work() for name, work in loads.items()} for _ in range(ROUNDS)]
    return {
        name: Reading(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True)))
        for name in loads
    }
