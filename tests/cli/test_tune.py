import json
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import tensorbind as tb
from tests.tools import zoo


@pytest.mark.parametrize("goal", ["latency", "throughput"])
def test_what_it_writes_is_used_as_it_is(cli, goal, device):
    result = cli("tune", "model.onnx", "--goal", goal, "--seconds", 0.1, "--device", device, "--json")
    assert result.json["speedup"] >= 1
    assert "Trying passes=False" in result.err
    assert "failed" not in [trial["verdict"] for trial in result.json["trials"]]
    config = tb.Config.from_file("model.tuned.toml")
    assert (config.device, config.pool_size is not None) == (device, goal == "throughput")
    with tb.create_predictor(config) as predictor, tb.PredictorPool(config) as pool:
        for runner in (predictor, pool):
            assert_allclose(runner.predict({"x": zoo.X})["y"], zoo.Y, rtol=1e-2)
    cli("compare", "model.onnx", "model.tuned.toml", "--rtol", 0.01)


def test_the_settings_of_a_config_file_are_kept(cli):
    zoo.save("decoder.onnx", zoo.decoder())
    Path("state.yaml").write_text(
        'model: decoder.onnx\ntimeout: 9\nstate: {"present.*": "past_key_values.*"}'
    )
    assert "Wrote new/fast.json" in cli("tune", "state.yaml", "-o", "new/fast.json", "--seconds", 0.05).out
    before, after = tb.Config.from_file("state.yaml"), tb.Config.from_file("new/fast.json")
    assert (after.state, after.timeout) == (before.state, 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "fast.onnx"], "ends in .toml"),
        (["-o", "model.onnx/fast.toml"], "no writable folder"),
        (["--goal", "speed"], "latency"),
        (["--tolerance", "-1"], "tolerance must be"),
        (["--seconds", "0"], "seconds must be"),
    ],
)
def test_a_mistake_is_refused_before_the_search(cli, arguments, message):
    errors = cli("tune", "model.onnx", *arguments, status=2).err
    assert message in errors
    assert "Trying" not in errors
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


@pytest.mark.slow
def test_what_it_writes_is_served_as_it_is(cli):
    from tensorbind.serving import start_server

    cli("tune", "model.onnx", "--goal", "throughput", "--seconds", 0.1)
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 4], "data": zoo.X.tolist()}]}
    with (
        start_server("model.tuned.toml", host="127.0.0.1", http_port=0, grpc_port=0) as server,
        closing(HTTPConnection(server.http_address())) as connection,
    ):
        connection.request("POST", "/v2/models/model.tuned/infer", json.dumps(request))
        answer = json.load(connection.getresponse())
    assert answer["outputs"][0]["data"] == zoo.Y.ravel().tolist()


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("mine.toml", '# Mine.\nmodel = "model.onnx"', "which this command reads"),
        ("pyproject.toml", '[project]\nname = "mine"', "does not load as a Config"),
    ],
)
def test_it_replaces_neither_the_original_nor_a_file_that_is_no_config(cli, name, text, reason):
    Path("mine.toml").write_text('model = "model.onnx"')
    Path(name).write_text(text)
    assert reason in cli("tune", "mine.toml", "-o", name, "--seconds", 0.1, status=2).err
    assert Path(name).read_text() == text


def test_the_default_name_is_reused_only_for_its_own_unedited_result(cli):
    def written(model):
        return cli("tune", model, "--seconds", 0.02, "--json").json["written"]

    Path("other").mkdir()
    zoo.save("other/model.onnx", zoo.linear())
    assert [written("model.onnx"), written("model.onnx")] == ["model.tuned.toml"] * 2
    assert written("other/model.onnx") == "model.tuned-2.toml"
    edited = "timeout = 3\n" + Path("model.tuned.toml").read_text()
    Path("model.tuned.toml").write_text(edited)
    assert written("model.onnx") == "model.tuned-3.toml"
    assert Path("model.tuned.toml").read_text() == edited
