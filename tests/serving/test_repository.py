import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from models.graph import Graph
from tensorbind import Config
from tensorbind.errors import ModelError, ModelNotFoundError
from tensorbind.predictor import Predictor
from tensorbind.serving import start_server
from tensorbind.serving.loaded_models import Repository
from tests.serving import zoo
from tests.serving.clients import Client, X, call, json_request, wait_until
from tests.support import external

VERSIONS = {
    f"m/{folder}/model.onnx": zoo.scale(n) for n, folder in ((1, 1), (2, 2), (10, 10), (0, "011"), (0, "old"))
}
TRITON_CONFIG = """# Saved by a colleague, café and all.
name: "m"
platform: "onnxruntime_onnx"
max_batch_size: 4
input [ { name: "x", data_type: TYPE_FP32, dims: [ 2, 2 ], reshape: { shape: [ 4 ] } } ]
output [ { name: "y", data_type: TYPE_FP32, dims: [ 4, 1 ], reshape: { shape: [ 4 ] } } ]
dynamic_batching { max_queue_delay_microseconds: 100000000 preferred_batch_size: [ 4 ] }
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
model_warmup [ { name: "w" batch_size: 2 inputs { key: "x" value { dims: [2, 2] random_data: true } } } ]
"""


def factor(server, path="m"):
    """What the served model multiplies by, or the status of its refusal."""
    answer = call(server, f"/v2/models/{path}/infer", json_request({"x": np.ones((1, 4), np.float32)}))
    return answer.json()["outputs"][0]["data"][0] if answer.status == 200 else answer.status


@pytest.mark.parametrize(
    ("source", "name", "path"),
    [
        ("my.net.onnx", None, "my.net"),
        ("my.net.onnx", "other", "other"),
        ("tuned.yaml", None, "tuned"),
        ("m", None, "m"),
    ],
)
def test_one_model_is_served_under_its_stem_or_a_given_name(tmp_path, source, name, path):
    zoo.write(tmp_path, {"my.net.onnx": zoo.scale(), "m/1/model.onnx": zoo.scale()})
    Config(tmp_path / "my.net.onnx", threads=1, pool_size=2).to_file(tmp_path / "tuned.yaml")
    with start_server(tmp_path / source, name=name, http_port=0, grpc_port=None) as server:
        assert factor(server, path) == 2


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("all {}", [1, 2, 10]),
        ("latest { num_versions: 2 }", [2, 10]),
        ("specific { versions: 1 }", [1]),
    ],
)
def test_the_version_policy_picks_the_folders(serve, policy, served):
    server = serve({**VERSIONS, "m/config.pbtxt": f"version_policy {{ {policy} }}"})
    assert call(server, "/v2/models/m").json()["versions"] == list(map(str, served))
    assert [factor(server, f"m/versions/{n}") for n in (1, 2, 10)] == [
        n if n in served else 404 for n in (1, 2, 10)
    ]
    assert factor(server) == served[-1]


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "big5", "utf-16-le"])
@pytest.mark.parametrize("file", ["config.pbtxt", "labels.txt"])
def test_text_in_another_encoding_is_refused_and_never_garbled(serve, file, encoding):
    texts = {
        "config.pbtxt": 'output { name: "y" dims: [-1, 4] label_filename: "labels.txt" }',
        "labels.txt": "a",
    }
    files = {f"m/{name}": text.encode() for name, text in texts.items()}
    files[f"m/{file}"] = f"日本\n{texts[file]}".encode(encoding)
    with pytest.raises(ModelError, match=f"{file}.* is not Unicode text.*Save it as UTF-8"):
        serve({"m/1/model.onnx": zoo.scale(), **files})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_a_triton_configuration_is_followed_however_it_was_saved(serve, caplog, encoding):
    config = TRITON_CONFIG.replace("\n", "\r\n").encode(encoding)
    with Client("http", serve({"m/1/model.onnx": zoo.scale(), "m/config.pbtxt": config})) as client:
        assert client.get_model_metadata("m")["inputs"][0]["shape"] == [-1, 2, 2]
        assert client.get_model_config("m")["input"][0]["dims"] == [2, 2]
        assert_array_equal(client.run("m", {"x": X.reshape(2, 2, 2)})["y"], X.reshape(2, 4, 1) * 2)
        with pytest.raises(InferenceServerException, match="max_batch_size, 4"):
            client.run("m", {"x": np.zeros((5, 2, 2), np.float32)})
    assert "max_queue_delay_microseconds" in caplog.text


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("max_batch_sise: 4", "max_batch_sise"),
        ('name: "other"', "names the model 'other'"),
        ('backend: "pytorch"', "only ONNX models"),
        ("batch_input {}", "batch_input"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('input { name: "z" }', "input 'z', which the model lacks"),
        ('input { name: "x" data_type: TYPE_INT8 }', "the model's, FP32"),
        ('input { name: "x" dims: 5 }', r"but the model has \[-1, 4\]"),
        ('input { name: "x" dims: [1, 5] reshape { shape: [1, 4] } }', "cannot be reshaped"),
        ('input { name: "x" allow_ragged_batch: true }', "tensorbind.toml"),
        ('output { name: "y" label_filename: "../labels" }', "inside the model's folder"),
        ('output { name: "y" label_filename: "absent" }', "cannot be read"),
        ('default_model_filename: "/model.onnx"', "inside the model's folder"),
        ("version_policy { specific { versions: 3 } }", r"asks for versions \[3\]"),
        ('model_warmup { inputs { key: "x" value { dims: 3 } } }', r"model_warmup gives 'x' shape \[1, 3\]"),
    ],
)
def test_a_configuration_that_does_not_fit_stops_the_start(serve, config, complaint):
    with pytest.raises(ModelError, match=f"Model 'm' cannot be served.*{complaint}"):
        serve({"m/1/model.onnx": zoo.scale(), "m/config.pbtxt": config})


def test_a_missing_or_empty_repository_is_named(tmp_path):
    with pytest.raises(ModelNotFoundError, match="holds no model"):
        start_server(tmp_path, http_port=0)
    with pytest.raises(ModelNotFoundError, match="does not exist"):
        start_server(tmp_path / "absent", http_port=0)


def test_control_is_off_by_default(client):
    for change in (client.load_model, client.unload_model):
        with pytest.raises(InferenceServerException, match="--allow-model-control"):
            change("scale")
    assert client.is_model_ready("scale")


def test_models_are_listed_loaded_and_unloaded(serve, tmp_path, protocol):
    server = serve({"m/1/model.onnx": zoo.scale()}, allow_model_control=True)
    zoo.write(tmp_path, {"new/3/model.onnx": zoo.scale(3)})
    with Client(protocol, server) as client:

        def states():
            return {row["name"]: row["state"] for row in client.plain("get_model_repository_index")}

        assert states() == {"m": "READY", "new": "UNAVAILABLE"}
        client.load_model("new")
        client.unload_model("m")
        assert states() == {"m": "UNAVAILABLE", "new": "READY"}
        assert client.is_server_ready()
    assert (factor(server), factor(server, "new")) == (503, 3)
    assert [row["name"] for row in call(server, "/v2/repository/index", {"ready": True}).json()] == ["new"]


def test_a_path_outside_the_repository_is_refused(tmp_path, protocol):
    zoo.write(tmp_path, {"served/m.onnx": zoo.scale(), "private/1/model.onnx": zoo.scale()})
    with (
        start_server(tmp_path / "served", http_port=0, grpc_port=0, allow_model_control=True) as server,
        Client(protocol, server) as client,
    ):
        for name in ("../private", str(tmp_path / "private"), "..", "..\\private"):
            with pytest.raises(InferenceServerException, match="is not a model name"):
                client.load_model(name)


def test_a_broken_version_leaves_the_old_one_serving(serve, tmp_path, protocol):
    server = serve({"m/1/model.onnx": zoo.scale()}, allow_model_control=True)
    zoo.write(tmp_path, {"m/2/model.onnx": zoo.scale(3)[:40]})
    with (
        Client(protocol, server) as client,
        pytest.raises(InferenceServerException, match="failed to load") as error,
    ):
        client.load_model("m")
    assert str(tmp_path) not in str(error.value)
    assert "onnxruntime_src" not in str(error.value)
    assert factor(server) == 2


def test_a_server_that_can_recover_starts_unready_with_a_broken_model(serve, tmp_path):
    server = serve({"m.onnx": b"not a model", "good.onnx": zoo.scale()}, allow_model_control=True)
    assert (call(server, "/v2/health/ready").status, factor(server), factor(server, "good")) == (503, 503, 2)
    zoo.write(tmp_path, {"m.onnx": zoo.scale(3)})
    assert call(server, "/v2/repository/models/m/load", b"").status == 200
    assert (call(server, "/v2/health/ready").status, factor(server)) == (200, 3)


def test_a_new_version_takes_over_only_after_its_warm_up(serve, tmp_path, monkeypatch):
    server = serve({"m/1/model.onnx": zoo.scale(1)}, allow_model_control=True)
    seen, warmup = [], Predictor.warmup

    def observed(self, **options):
        warmup(self, **options)
        seen.append(factor(server))

    monkeypatch.setattr(Predictor, "warmup", observed)
    zoo.write(tmp_path, {"m/2/model.onnx": zoo.scale(2)})
    call(server, "/v2/repository/models/m/load", b"")
    assert (set(seen), factor(server)) == ({1}, 2)


@pytest.mark.parametrize(("kernel", "warmed"), [(9, True), (999, False)])
def test_a_model_that_refuses_small_inputs_is_served_and_warmed_up_if_possible(serve, caplog, kernel, warmed):
    graph = Graph("smoothing")
    graph.node(
        "Conv", graph.input("x", np.float32, ["batch", 1, "n"]), np.ones((1, 1, kernel), np.float32), name="y"
    )
    graph.output("y", np.float32, ["batch", 1, "m"])
    with Client("http", serve({"m.onnx": graph.serialize()})) as client:
        assert client.run("m", {"x": np.ones((1, 1, kernel), np.float32)})["y"].item() == kernel
    assert ("no warm-up" not in caplog.text) == warmed


def test_queued_requests_are_answered_by_the_version_that_took_them(gate, serve, tmp_path):
    server = serve({"m/1/model.onnx": zoo.scale(1)}, allow_model_control=True)
    futures = [gate.queue(server, factor, server) for _ in range(3)]
    zoo.write(tmp_path, {"m/2/model.onnx": zoo.scale(2)})
    assert call(server, "/v2/repository/models/m/load", b"").status == 200
    gate.opened.set()
    assert ([future.result() for future in futures], factor(server)) == ([1, 1, 1], 2)


def test_polling_follows_the_folder_and_loses_no_request(serve, tmp_path):
    server = serve({"m/1/model.onnx": zoo.scale(1), "gone.onnx": zoo.scale()}, poll_seconds=0.02)
    done = threading.Event()

    def load():
        seen = []
        while not done.is_set():
            seen.append(factor(server))
        return seen

    with ThreadPoolExecutor(3) as threads:
        loads = [threads.submit(load) for _ in range(3)]
        try:
            for version in (2, 3, 4):
                zoo.write(tmp_path, {f"m/{version}/model.onnx": zoo.scale(version)})
                wait_until(lambda version=version: factor(server) == version)
        finally:
            done.set()
    for future in loads:
        assert future.result() == sorted(future.result())
        assert set(future.result()) <= {1, 2, 3, 4}
    shutil.rmtree(tmp_path / "m/4")
    (tmp_path / "gone.onnx").unlink()
    wait_until(lambda: (factor(server), factor(server, "gone")) == (3, 404))


def test_an_upload_needs_its_own_permission(serve, protocol):
    with Client(protocol, serve({"m.onnx": zoo.scale()}, allow_model_control=True)) as client:
        with pytest.raises(InferenceServerException, match="--allow-model-upload"):
            client.load_model("m", config="{}", files={"file:1/model.onnx": zoo.scale(3)})
        assert_array_equal(client.run("m", {"x": X})["y"], X * 2)


def test_an_uploaded_model_is_served_and_its_paths_are_confined(serve, tmp_path, protocol):
    server = serve({}, allow_model_control=True, allow_model_upload=True)
    with Client(protocol, server) as client:
        client.load_model(
            "m", config=json.dumps({"max_batch_size": 2}), files={"file:5/model.onnx": zoo.scale(5)}
        )
        for path in ("file:../model.onnx", "file:1/../../model.onnx", "file:tensorbind.toml"):
            with pytest.raises(InferenceServerException, match="must be config, or a file"):
                client.load_model("m", config="{}", files={path: zoo.scale()})
        with pytest.raises(InferenceServerException, match="operator libraries"):
            client.load_model("m", config='{"model_operations": {"op_library_filename": ["1/a.so"]}}')
    assert factor(server, "m/versions/5") == 5
    assert not list(tmp_path.iterdir())


def constant(server, name):
    answer = call(
        server, f"/v2/models/{name}/infer", json_request({"x": np.zeros(external.SIZE, np.float32)})
    )
    return answer.json()["outputs"][0]["data"][0]


@pytest.mark.parametrize("source", ["files/model.onnx", "files", "model.toml", "model"])
def test_polling_follows_external_weights_wherever_they_lie(tmp_path, source):
    config = Config(external.save(tmp_path / "files", 1, "subgraph", ".hidden"))
    for name in "model.toml", "model/tensorbind.toml":
        config.to_file(tmp_path / name)
    with start_server(tmp_path / source, http_port=0, grpc_port=None, poll_seconds=0.02) as server:
        assert constant(server, "model") == 1
        external.save(tmp_path / "files", 2, "subgraph", ".hidden")
        wait_until(lambda: constant(server, "model") == 2)


def test_an_upload_and_its_weights_stay_in_memory(serve, tmp_path_factory, monkeypatch):
    folder, sizes, build = tmp_path_factory.mktemp("upload"), [], Repository._plans
    external.save(folder, 7, "subgraph")
    files = {f"file:1/{path.name}": path.read_bytes() for path in folder.iterdir()}

    def watched(self, name, source, upload):
        sizes.extend(path.stat().st_size for path in source.rglob("*.*"))
        return build(self, name, source, upload)

    server = serve({}, allow_model_control=True, allow_model_upload=True)
    monkeypatch.setattr(Repository, "_plans", watched)
    with Client("http", server) as client:
        client.load_model("m", config="{}", files=files)
        del files["file:1/weights.bin"]
        with pytest.raises(InferenceServerException, match=r"weights\.bin', which was not uploaded"):
            client.load_model("m", config="{}", files=files)
    assert constant(server, "m") == 7
    assert set(sizes) == {0}
