import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest

from tensorbind.pool import batcher
from tensorbind.serving import start_server
from tensorbind.serving.scheduling import inline
from tensorbind.serving.scheduling.execution import BatchRunner
from tensorbind.serving.scheduling.stepping import StepRunner
from tests.serving import zoo
from tests.serving.clients import Client, metric, wait_until

NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"


@pytest.fixture(scope="session")
def zoo_folder(tmp_path_factory):
    files = {
        "scale.onnx": zoo.scale(),
        "a model ü.onnx": zoo.scale(3),
        "scalar.onnx": zoo.scale(shape=()),
        "two.onnx": zoo.sum_and_difference(),
        "numbers.onnx": zoo.echo({name: np.dtype(name) for name in NUMBERS.split()}),
        "floats.onnx": zoo.echo({"x": np.float32}),
        "brain.onnx": zoo.echo({"x": ml_dtypes.bfloat16}),
        "text.onnx": zoo.echo({"x": object}),
        "lookup.onnx": zoo.lookup(),
        "centre.onnx": zoo.centre(),
        "encoder/model.onnx": zoo.encoder(),
        "encoder/tensorbind.toml": zoo.RAGGED_CONFIG,
        "total/model.onnx": zoo.accumulator(),
        "total/tensorbind.toml": zoo.STATE_CONFIG,
    }
    return zoo.write(tmp_path_factory.mktemp("zoo"), files)


@pytest.fixture(scope="module")
def server(zoo_folder):
    """Every model of the zoo, with the default settings."""
    with start_server(zoo_folder, http_port=0, grpc_port=0) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def client(protocol, server):
    with Client(protocol, server) as connected:
        yield connected


@pytest.fixture
def serve(tmp_path):
    """Start a server on a repository, in `tmp_path`, that holds these files."""
    with ExitStack() as stack:

        def start(files, **settings):
            running = start_server(zoo.write(tmp_path, files), **{"http_port": 0, "grpc_port": 0, **settings})
            return stack.enter_context(running)

        yield start


class Gate:
    """Holds runs back, so that a test decides what gathers in the queue. `batches` has their request ids."""

    def __init__(self, threads):
        self.opened = threading.Event()
        self.batches = []
        self._threads = threads

    def queue(self, server, work, *arguments, **options):
        """Do `work` on a thread, and return its future once the server has accepted the request."""
        before = metric(server, "tensorbind_pending_requests")
        future = self._threads.submit(work, *arguments, **options)
        wait_until(lambda: future.done() or metric(server, "tensorbind_pending_requests") > before)
        return future


@pytest.fixture
def gate(monkeypatch, serve):
    def hold_back(runner):
        def held_back(self, member, jobs):
            gate.batches.append([job.request.id for job in jobs])
            gate.opened.wait()
            return run(self, member, jobs)

        run = runner.run
        monkeypatch.setattr(runner, "run", held_back)

    monkeypatch.setattr(inline, "QUICK_NS", 0)
    monkeypatch.setattr(batcher, "_COSTLY_SECONDS", math.inf)
    hold_back(BatchRunner)
    hold_back(StepRunner)
    with ThreadPoolExecutor(16) as threads:
        gate = Gate(threads)
        yield gate
        gate.opened.set()
