import json
import queue

import grpc
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.serving import zoo
from tests.serving.clients import Client, X, binary_part, call, json_request
from tests.serving.conftest import NUMBERS


def extremes(name):
    dtype = np.dtype(name)
    if dtype.kind == "b":
        return np.array([True, False])
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array([info.min, info.max, info.tiny if dtype.kind == "f" else 1], dtype)


def test_health_and_server_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("scale")
    assert client.is_model_ready("scale", "1")
    assert not client.is_model_ready("scale", "2")
    assert not client.is_model_ready("absent")
    metadata = client.plain("get_server_metadata")
    assert metadata["name"] == "tensorbind"
    assert {"binary_tensor_data", "sequence", "statistics"} <= set(metadata["extensions"])
    assert "system_shared_memory" not in metadata["extensions"]


def test_model_metadata_and_config_describe_the_tensors(client):
    metadata = client.plain("get_model_metadata", "scale")
    (tensor,) = metadata["inputs"]
    assert (metadata["versions"], metadata["platform"]) == (["1"], "onnxruntime_onnx")
    assert (tensor["name"], tensor["datatype"], list(map(int, tensor["shape"]))) == ("x", "FP32", [-1, 4])
    config = client.plain("get_model_config", "scale")
    (output,) = config["output"]
    assert (output["name"], output["data_type"], list(map(int, output["dims"]))) == (
        "y",
        "TYPE_FP32",
        [4],
    )
    assert "dynamic_batching" in config


def test_the_answer_names_its_model_and_request(client):
    result = client.infer("a model ü", client.inputs({"x": X}), request_id="näme\n1")
    assert_array_equal(result.as_numpy("y"), X * 3)
    response = client.response(result)
    assert (response["model_name"], response["model_version"], response["id"]) == (
        "a model ü",
        "1",
        "näme\n1",
    )


def test_every_number_type_comes_back_unchanged(client):
    outputs = client.run("numbers", {f"in_{name}": extremes(name) for name in NUMBERS.split()})
    for name in NUMBERS.split():
        assert_array_equal(outputs[f"out_{name}"], extremes(name), strict=True)


def test_every_number_type_survives_json(server):
    arrays = {f"in_{name}": extremes(name) for name in NUMBERS.split()}
    outputs = call(server, "/v2/models/numbers/infer", json_request(arrays)).json()["outputs"]
    for output, array in zip(outputs, arrays.values(), strict=True):
        assert_array_equal(np.array(output["data"], array.dtype), array)


def test_bfloat16_travels_in_binary(server):
    values = np.array([1.5, -3e38], ml_dtypes.bfloat16)
    answer = call(
        server, "/v2/models/brain/infer", values.tobytes(), {"Inference-Header-Content-Length": "0"}
    )
    assert answer.body.endswith(values.tobytes())
    assert b'"BF16"' in answer.body


def test_strings_come_back_unchanged(client):
    words = np.array([b"", "żółć 🙂".encode(), b'a"b\\', b"NaN"], object)
    assert_array_equal(client.run("text", {"in_x": words})["out_x"], words)


def test_json_carries_nan_and_infinity(server):
    values = np.array([np.nan, 0, np.inf, -np.inf, 1, 2], np.float32)
    with Client("http", server) as client:
        asked = [client.module.InferRequestedOutput("out_x", binary_data=False)]
        inputs = client.inputs({"in_x": values}, binary_data=False)
        result = client.infer("floats", inputs, outputs=asked, request_id="NaN Infinity")
    assert_array_equal(result.as_numpy("out_x"), values)
    assert result.get_response()["id"] == "NaN Infinity"


def test_json_data_may_be_nested(server):
    request = json_request({"x": X})
    request["inputs"][0]["data"] = X.astype(int).tolist()
    assert call(server, "/v2/models/scale/infer", request).json()["outputs"] == [
        {"name": "y", "datatype": "FP32", "shape": [2, 4], "data": (X * 2).ravel().tolist()}
    ]


def test_binary_and_json_tensors_mix(server):
    a, b = np.array([[5, 7]], np.int32), np.array([[1, 2]], np.int32)
    with Client("http", server) as client:
        inputs = client.inputs({"a": a}, binary_data=False) + client.inputs({"b": b})
        asked = [client.module.InferRequestedOutput(name, name == "sum") for name in ("difference", "sum")]
        result = client.infer("two", inputs, outputs=asked)
    assert result.get_output("difference")["data"] == [4, 5]
    assert_array_equal(result.as_numpy("sum"), a + b)


def test_only_the_outputs_asked_for_are_sent(client):
    ones = np.ones((1, 3), np.int32)
    assert list(client.run("two", {"b": ones, "a": ones}, ["difference"])) == ["difference"]


def test_empty_tensors_are_answered(client):
    assert client.run("scale", {"x": X[:0]})["y"].shape == (0, 4)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_scalar_may_come_with_or_without_an_axis(server, shape):
    (output,) = call(
        server, "/v2/models/scalar/infer", json_request({"x": np.full(shape, 4, np.float32)})
    ).json()["outputs"]
    assert (output["shape"], output["data"]) == ([], [8])


@pytest.mark.parametrize("request_id", ["", "a", "ab", "abc"])
def test_large_tensors_are_right_at_every_alignment(client, request_id):
    values = np.random.default_rng(0).random(1_200_001, np.float32)
    assert_array_equal(client.run("floats", {"in_x": values}, request_id=request_id)["out_x"], values)


def test_a_bare_tensor_is_answered_in_binary(server):
    answer = call(server, "/v2/models/scale/infer", X.tobytes(), {"Inference-Header-Content-Length": "0"})
    assert_array_equal(binary_part(answer), X.ravel() * 2)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression_works_both_ways(client, coding):
    values = np.arange(50_000, dtype=np.float32)
    sides = ["request_", "response_"] if client.protocol == "http" else [""]
    options = {f"{side}compression_algorithm": coding for side in sides}
    assert_array_equal(client.run("floats", {"in_x": values}, **options)["out_x"], values)


def test_a_response_is_compressed_only_in_a_coding_that_is_accepted(server):
    request = json_request({"in_x": np.zeros(500, np.float32)})
    for accepted, used in (("br, gzip;q=0.5", "gzip"), ("gzip;q=0", None), ("identity, deflate;q=0.1", None)):
        answer = call(server, "/v2/models/floats/infer", request, {"Accept-Encoding": accepted})
        assert answer.headers["Content-Encoding"] == used


def test_grpc_takes_typed_contents(server):
    request = service_pb2.ModelInferRequest(model_name="scale")
    request.inputs.add(name="x", datatype="FP32", shape=X.shape).contents.fp32_contents.extend(X.ravel())
    with grpc.insecure_channel(server.grpc_address()) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert response.raw_output_contents[0] == (X * 2).tobytes()


def test_a_stream_answers_in_order_and_outlives_a_failure(server):
    answers = queue.Queue()
    with Client("grpc", server) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for index in range(150):
            client.async_stream_infer("absent" if index == 3 else "scale", client.inputs({"x": X + index}))
        results = [answers.get(timeout=60) for _ in range(150)]
        client.stop_stream()
    for index, result in enumerate(results):
        if index == 3:
            assert "no model 'absent'" in str(result)
        else:
            assert_array_equal(result.as_numpy("y"), (X + index) * 2)


def test_classification_gives_the_best_scores_with_their_labels(serve, protocol):
    config = 'max_batch_size: 8 output { name: "y" dims: 4 label_filename: "labels.txt" }'
    labels = "ant\r\nbee\r\ncafé\r\n".encode("utf-16")
    server = serve({"m/1/model.onnx": zoo.scale(), "m/config.pbtxt": config, "m/labels.txt": labels})
    with Client(protocol, server) as client:
        inputs = client.inputs({"x": np.array([[1, 0, 3, 2], [5, 5, np.nan, 0]], np.float32)})
        result = client.infer("m", inputs, outputs=[client.module.InferRequestedOutput("y", class_count=2)])
    assert result.as_numpy("y").tolist() == [
        ["6.000000:2:café".encode(), b"4.000000:3"],
        [b"10.000000:0:ant", b"10.000000:1:bee"],
    ]


def test_statistics_count_rows_runs_and_failures(serve, protocol):
    server = serve({"m.onnx": zoo.scale()})
    with Client(protocol, server) as client:
        for _ in range(3):
            client.run("m", {"x": X})
        with pytest.raises(InferenceServerException):
            client.run("m", {"wrong": X})
        (stats,) = client.plain("get_inference_statistics", "m")["model_stats"]
    assert (int(stats["inference_count"]), int(stats["execution_count"]), stats["version"]) == (6, 3, "1")
    counts = {name: int(entry.get("count", 0)) for name, entry in stats["inference_stats"].items()}
    computing = dict.fromkeys(("success", "queue", "compute_input", "compute_infer", "compute_output"), 3)
    assert counts == {**computing, "fail": 1, "cache_hit": 0, "cache_miss": 0}
    # perf_analyzer reads numbers, not protobuf's strings.
    assert (
        json.dumps(call(server, "/v2/models/stats").json()["model_stats"][0]["batch_stats"][0]["batch_size"])
        == "2"
    )


def test_an_output_that_the_protocol_cannot_carry_is_left_out(serve, caplog):
    server = serve({"m.onnx": zoo.with_sequence_output()})
    outputs = call(server, "/v2/models/m/infer", json_request({"x": X[0, :2]})).json()["outputs"]
    assert [output["name"] for output in outputs] == ["y"]
    assert "'list' is a sequence" in caplog.text


def test_an_overridden_weight_does_not_reach_the_next_client(serve, protocol):
    model, bias = zoo.with_default()
    server = serve({"m/1/model.onnx": model, "m/config.pbtxt": f'input {{ name: "{bias}" optional: true }}'})
    with Client(protocol, server) as client:
        for _ in range(3):
            assert_array_equal(client.run("m", {"x": X, bias: X[1]})["y"], X + X[1])
            assert_array_equal(client.run("m", {"x": X})["y"], X + 1)


def test_a_model_is_served_on_every_device(device, serve, protocol):
    with Client(protocol, serve({"m.onnx": zoo.scale()}, device=device, instances=2)) as client:
        for rows in (2, 50_000, 3):
            x = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
            assert_array_equal(client.run("m", {"x": x})["y"], x * 2)
