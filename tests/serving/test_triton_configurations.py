"""What Triton makes of a repository, where that is not plain from the files."""

import errno
import json
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tensorbind.errors import ModelNotFoundError
from tensorbind.serving import ServerSettings
from tensorbind.serving.repository import plan
from tests.serving import zoo
from tests.serving.clients import Client, X, call, metric, wait_until
from tests.serving.test_batching import gathered, infer
from tests.serving.test_repository import VERSIONS, factor
from tests.support import graphs


def configured(model, config):
    return {"m/1/model.onnx": model, "m/config.pbtxt": config}


def test_a_scalar_is_declared_as_one_element(serve, protocol):
    model = graphs.model(
        "(float[n] x, float k) => (float y) { s = Mul(x, k) y = ReduceSum<keepdims = 0>(s) }"
    )
    config = 'input { name: "k" dims: 1 } output { name: "y" dims: 1 }'
    outputs = infer(protocol, serve(configured(model, config)), {"x": X[0], "k": np.float32([2])})
    assert_array_equal(outputs["y"], np.float32([12]), strict=True)


def test_a_row_of_one_number_is_declared_as_one_element(gate, serve):
    server = serve(configured(zoo.lookup(), 'max_batch_size: 4 input { name: "ids" dims: 1 }'))
    for row, future in enumerate(
        gathered(gate, "http", server, [{"ids": np.array([[n]])} for n in range(3)])
    ):
        assert_array_equal(future.result()["rows"], zoo.TABLE[[row]])
    assert gate.batches == [["0"], ["1", "2"]]


@pytest.mark.parametrize(
    ("model", "config", "batch", "dims"),
    [
        (zoo.scale(), "", 32, [4]),
        (zoo.scale(), 'input { name: "x" dims: 4 }', 32, [4]),
        (zoo.scale(), 'output { name: "y" data_type: TYPE_FP32 dims: 4 }', 32, [4]),
        (zoo.scale(), 'input { name: "x" dims: [-1, 4] }', 0, [-1, 4]),
        (zoo.scale(shape=(40, 4)), "", 0, [40, 4]),
    ],
    ids=["none", "input", "output", "whole", "fixed"],
)
def test_a_configuration_is_completed_and_limits_nothing_that_it_does_not_say(
    serve, model, config, batch, dims
):
    server, x = serve(configured(model, config)), np.ones((40, 4), np.float32)
    shown = call(server, "/v2/models/m/config").json()
    assert (shown["max_batch_size"], shown["input"][0]["dims"], shown["output"][0]["dims"]) == (
        batch,
        dims,
        dims,
    )
    assert_array_equal(infer("http", server, {"x": x})["y"], x * 2)


@pytest.mark.parametrize("labels", ['classlabels_strings = ["cat", "dog"]', "classlabels_int64s = [7, 9]"])
def test_a_classifiers_maps_are_served_as_a_table_with_its_labels(gate, serve, labels):
    key = "string" if "cat" in labels else "int64"
    text = f"""(float[n, 2] x) => (int64[n] label, seq(map({key}, float)) probability) {{
        label = ArgMax<axis = 1, keepdims = 0>(x)
        scores = Softmax(x)
        probability = ai.onnx.ml.ZipMap<{labels}>(scores)
    }}"""
    server, x = serve({"m.onnx": graphs.model(text)}), np.log(np.float32([[1, 3]]))
    for future in gathered(gate, "grpc", server, [{"x": x}] * 3):
        assert list(future.result()) == ["label", "probability"]
        np.testing.assert_allclose(future.result()["probability"], [[0.25, 0.75]], rtol=1e-6)
    assert len(gate.batches) == 2
    with Client("http", server) as client:
        asked = [client.module.InferRequestedOutput("probability", class_count=1)]
        best = client.infer("m", client.inputs({"x": x}), outputs=asked).as_numpy("probability").item()
    assert best == (b"0.750000:1:dog" if key == "string" else b"0.750000:1:9")


@pytest.mark.parametrize(
    ("policy", "timeout", "expires"),
    [
        ("default_timeout_microseconds: 1000", 10**9, True),
        ("default_timeout_microseconds: 1000 allow_timeout_override: true", 10**9, True),
        ("default_timeout_microseconds: 100000000 allow_timeout_override: true", 1, True),
        ("default_timeout_microseconds: 100000000", 1, False),
    ],
)
def test_a_request_only_shortens_the_operators_timeout_and_only_if_allowed(
    gate, serve, policy, timeout, expires
):
    server = serve(configured(zoo.scale(), f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}"))
    gate.queue(server, infer, "http", server, {"x": X})
    second = gate.queue(server, infer, "http", server, {"x": X}, timeout=timeout)
    if expires:
        assert "timeout expired" in str(second.exception(30))
    else:
        gate.queue(server, infer, "http", server, {"x": X})
        gate.opened.set()
        second.result()


@pytest.mark.parametrize(
    ("group", "gpus", "devices"),
    [
        ("gpus: [0]", [], ["cpu"]),
        ("count: 2", [], ["cpu"] * 2),
        ("count: 2", [0, 1], ["cuda:0", "cuda:1"] * 2),
        ("gpus: [1]", [0, 1], ["cuda:1"]),
        ("gpus: [2]", [0, 1], ["cpu"]),
        ("kind: KIND_GPU", [0, 1], ["cuda:0", "cuda:1"]),
        ("kind: KIND_GPU", [], ["cuda:0"]),
        ("kind: KIND_CPU", [0], ["cpu"]),
    ],
)
def test_instance_groups_are_placed_as_in_triton(tmp_path, monkeypatch, group, gpus, devices):
    monkeypatch.setattr(plan, "usable_gpus", lambda: gpus)
    zoo.write(tmp_path, configured(b"", f"instance_group {{ {group} }}"))
    assert list(plan.make_plans("m", tmp_path / "m", ServerSettings())[0].devices) == devices


def test_a_gpu_is_taken_by_a_group_and_is_not_left_unused_in_silence(cuda_device, serve, caplog):
    caplog.set_level("INFO", "tensorbind.serving")
    files = configured(zoo.scale(), "") | {
        "n/1/model.onnx": zoo.scale(),
        "n/config.pbtxt": "instance_group {}",
    }
    assert factor(serve(files), "n") == 2
    events = [(record.event, record.fields) for record in caplog.records if hasattr(record, "event")]
    assert [fields["model"] for event, fields in events if "GPU is unused" in event] == ["m"]
    assert [fields["devices"][0] for event, fields in events if event == "model loaded"] == [
        "cpu",
        cuda_device,
    ]


def test_the_parameters_of_accelerators_reach_their_providers(tmp_path):
    config = """instance_group { kind: KIND_GPU gpus: 0 } optimization { execution_accelerators {
        gpu_execution_accelerator { name: "tensorrt"
            parameters [{ key: "precision_mode" value: "FP16" },
                { key: "max_workspace_size_bytes" value: "9" }] }
        gpu_execution_accelerator { name: "cuda" parameters { key: "use_tf32" value: "0" } } } }"""
    (made,) = plan.make_plans("m", zoo.write(tmp_path, configured(b"", config)) / "m", ServerSettings())
    assert [provider.options for provider in made.config.providers] == [
        {"trt_fp16_enable": "True", "trt_int8_enable": "False", "trt_max_workspace_size": "9"},
        {"use_tf32": "0"},
    ]


def test_an_absent_version_is_skipped(serve):
    server = serve({**VERSIONS, "m/config.pbtxt": "version_policy { specific { versions: [2, 3] } }"})
    assert call(server, "/v2/models/m").json()["versions"] == ["2"]


@pytest.mark.parametrize(
    ("model", "entry", "content"),
    [
        (zoo.lookup(), 'key: "ids" value { dims: 1', np.int64([3, 99]).tobytes()),
        (zoo.echo({"x": object}), 'key: "in_x" value { dims: 1', struct.pack("<I", 1) + b"a and more"),
    ],
    ids=["numbers", "strings"],
)
def test_a_warm_up_file_may_be_longer_than_its_tensor(serve, model, entry, content):
    config = f'model_warmup {{ inputs {{ {entry} input_data_file: "data" }} }} }}'
    assert (
        call(serve(configured(model, config) | {"m/warmup/data": content}), "/v2/models/m/ready").status
        == 200
    )


def test_free_sizes_of_state_start_at_one_and_control_inputs_are_fed(serve):
    text = """(float[1, 1] x, float[1] start, float[a, b] before) => (float[a, c] y, float[a, c] after) {
        head = Mul(x, start) after = Concat<axis = 1>(before, head, x) y = Identity(after) }"""
    config = """sequence_batching {
        control_input { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, -1] } }
        state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [-1, -1] } }"""
    server = serve(
        configured(graphs.model(text.replace("[a, b]", "[?, ?]").replace("[a, c]", "[?, ?]")), config)
    )
    infer("http", server, {"x": np.float32([[2]])}, sequence_id=1, sequence_start=True)
    assert infer("http", server, {"x": np.float32([[3]])}, sequence_id=1)["y"].tolist() == [[0, -2, 2, 0, 3]]


def test_what_is_not_served_is_named_and_stops_nothing(serve, caplog):
    files = {
        "m.onnx": zoo.scale(),
        "tuned.toml": 'model = "m.onnx"',
        "engine/config.pbtxt": 'backend: "tensorrt"',
    }
    server = serve(files)
    assert (call(server, "/v2/health/ready").status, factor(server), factor(server, "engine")) == (
        200,
        2,
        503,
    )
    assert "tuned.toml" in caplog.text
    assert "'tensorrt'" in call(server, "/v2/repository/index", b"").json()[0]["reason"]


def test_only_the_models_that_are_named_are_served_and_followed(serve, tmp_path):
    server = serve({"m.onnx": zoo.scale(), "broken.onnx": b"?"}, models=["m"], poll_seconds=0.02)
    zoo.write(tmp_path, {"late.onnx": zoo.scale(), "m.onnx": zoo.scale(3)})
    wait_until(lambda: factor(server) == 3)
    assert (factor(server, "late"), metric(server, "tensorbind_ready")) == (404, 1)
    with pytest.raises(ModelNotFoundError, match=r"no model 'lat'.*'late'"):
        serve({}, models=["lat"])


def test_an_upload_to_a_full_disk_leaves_nothing(serve, tmp_path_factory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    server, scratch = (
        serve({}, allow_model_control=True, allow_model_upload=True),
        tmp_path_factory.mktemp("full"),
    )
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(Path, "write_bytes", full)
    with Client("grpc", server) as client, pytest.raises(InferenceServerException, match="No space left"):
        client.load_model("m", config=json.dumps({}), files={"file:1/model.onnx": zoo.scale()})
    assert not list(scratch.iterdir())
