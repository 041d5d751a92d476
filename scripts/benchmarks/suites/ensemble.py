"""Text to scores through an ensemble, beside the same pipeline on KServe 0.21 and MLServer 1.7.

tensorbind serves `examples/repositories/ranking`: a Python model that tokenises, Optimum's export of
ms-marco-MiniLM-L6-v2 with ragged batches, and a Python model that sorts. Each peer does all three in one
method, with `session.run` on the request's padded batch, and joins no requests. All models use every core.

A request is JSON with a query and 8 passages of seeded words, whose counts are log-normal with a median of 40
and a sigma of 0.5. wrk sends 32 such requests in rotation on 4 connections. Scores are checked against each
other first. The servers then take turns of four seconds, and each figure is the median of five rounds.
"""

import json
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from examples import pipelines
from models import stock
from scripts.benchmarks.measure import Report
from scripts.benchmarks.serving import load, peer_servers
from scripts.benchmarks.workloads import SENTENCE
from tests.serving import clients
from tests.serving.processes import ServerProcess

PATH, HEADERS = "/v2/models/search/infer", {"Content-Type": "application/json"}
REQUESTS, PASSAGES, CONNECTIONS, SECONDS = 32, 8, 4, 4


def run(report: Report) -> None:
    bodies = _bodies()
    requests = [clients.on_the_wire(PATH, body, HEADERS) for body in bodies]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        folder = Path(scratch)
        (folder / "search").symlink_to(stock.cross_encoder())
        ours = ServerProcess(pipelines.ranking(folder / "ours"), "--allow-python-models")
        servers = {"tensorbind": running.enter_context(ours)}
        for name in peer_servers.PEERS:
            servers[name] = running.enter_context(peer_servers.started(name, folder, ["search"]))
        answers = [clients.call(server, PATH, bodies[0], HEADERS).json() for server in servers.values()]
        first, *others = ({each["name"]: each["data"] for each in answer["outputs"]} for answer in answers)
        for other in others:
            np.testing.assert_allclose(other["scores"], first["scores"], atol=1e-3)
            np.testing.assert_equal(other["ranked"], first["ranked"])
        readings = load.in_turns(
            {
                name: partial(load.over_http, server.http_address(), requests, CONNECTIONS, SECONDS)
                for name, server in servers.items()
            }
        )
    rates = {name: reading.per_second for name, reading in readings.items()}
    report.add(
        "A query and 8 passages, ranked",
        "throughput over the best peer's",
        rates["tensorbind"] / max(rates[name] for name in peer_servers.PEERS),
        at_least=1.5,
        unit="requests/s",
        readings=rates,
    )


def _bodies() -> list[bytes]:
    random, words = np.random.default_rng(0), SENTENCE.split()

    def texts(*counts: float) -> np.ndarray:
        return np.array([" ".join(random.choice(words, round(count))) for count in counts], object)

    requests = (
        {"query": texts(6), "passages": texts(*random.lognormal(np.log(40), 0.5, PASSAGES))}
        for _ in range(REQUESTS)
    )
    return [json.dumps(clients.json_request(request)).encode() for request in requests]
