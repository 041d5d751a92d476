"""NVIDIA's load generator, which is built on Triton's C++ client."""

import csv
import subprocess

import pytest

from tensorbind.serving import start_server
from tests.serving import peers
from tests.serving.clients import metric

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(zoo_folder):
    with start_server(zoo_folder, http_port=0, grpc_port=0, allow_shared_memory=True) as running:
        yield running


@pytest.mark.parametrize(
    ("protocol", "model", "options"),
    [
        ("http", "scale", "-b 2"),
        ("grpc", "scale", "-b 2"),
        ("grpc", "scale", "--streaming"),
        ("http", "scale", "--shared-memory system"),
        ("grpc", "scale", "--shared-memory system"),
        ("http", "total", "--input-data zero --sequence-length 5"),
        ("grpc", "total", "--input-data zero --sequence-length 5 --streaming"),
    ],
)
def test_perf_analyzer_measures_a_model_with_no_configuration(server, tmp_path, protocol, model, options):
    address = server.http_address() if protocol == "http" else server.grpc_address()
    rows, failures = metric(server, "tensorbind_rows_total"), metric(server, "tensorbind_errors_total")
    load = ["--concurrency-range", "4", "--request-count", "200", "-f", tmp_path / "report.csv"]
    command = [*peers.perf_analyzer(), "-m", model, "-i", protocol, "-u", address, *load, *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    [report] = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
    assert metric(server, "tensorbind_rows_total") - rows >= (400 if "-b" in options else 200)
    assert metric(server, "tensorbind_errors_total") == failures
