"""The Dockerfile's entry point, run without Docker."""

import json

import pytest
import typer

from tensorbind.cli.app import app
from tests.docs.pages import ROOT
from tests.serving import zoo
from tests.serving.clients import X, call, json_request
from tests.serving.processes import ServerProcess

DOCKER_STOP_SECONDS = 10
_LINE = (ROOT / "examples/deploy/Dockerfile").read_text().partition("ENTRYPOINT")[2].splitlines()[0]
OPTIONS = [option for option in json.loads(_LINE)[2:] if not option.startswith("--host=")]


def test_the_drain_ends_before_docker_kills():
    serve = typer.main.get_command(app).commands["serve"]
    given = serve.make_context("serve", [*OPTIONS, "models"]).params
    assert given["drain_delay_seconds"] + given["drain_seconds"] < DOCKER_STOP_SECONDS


@pytest.mark.mock
def test_the_image_serves_on_a_gpu_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_CUDA_TRACE", str(tmp_path / "calls"))
    with ServerProcess(zoo.write(tmp_path / "models", {"scale.onnx": zoo.scale()}), *OPTIONS) as server:
        assert call(server, "/v2/models/scale/infer", json_request({"x": X})).status == 200
    assert f"pinned>device bytes={X.nbytes}" in (tmp_path / "calls").read_text()
