"""Starts KServe or MLServer on a folder of models."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.serving import clients, peers
from tests.serving.processes import free_port

PEERS = {"KServe": peers.kserve_python, "MLServer": peers.mlserver_python}


@contextmanager
def started(name: str, folder: Path, models: Sequence[str]) -> Iterator[SimpleNamespace]:
    http, rpc = free_port(), free_port()
    server = SimpleNamespace(
        http_address=lambda: f"127.0.0.1:{http}", grpc_address=lambda: f"127.0.0.1:{rpc}"
    )
    command = [
        PEERS[name](),
        Path(__file__).with_name(f"{name.lower()}_peer.py"),
        folder,
        str(http),
        str(rpc),
    ]

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{name} stopped with status {process.returncode}.")
        try:
            return all(clients.call(server, f"/v2/models/{model}/ready").status == 200 for model in models)
        except ConnectionError:
            return False

    with subprocess.Popen(command, cwd=folder) as process:
        try:
            clients.wait_until(is_ready, 120)
            yield server
        finally:
            process.kill()
