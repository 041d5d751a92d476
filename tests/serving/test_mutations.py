"""Valid requests, damaged at random, get an answer or a refusal and never an internal error."""

import contextlib
import http.client
import json

import grpc
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from tensorbind.errors import ConfigError
from tensorbind.serving import Limits
from tensorbind.serving.protocol import grpc_codec, http_codec
from tensorbind.serving.repository.model_config import parse_pbtxt
from tests.serving.clients import X, binary_request, json_request
from tests.serving.test_bad_input import INTERNALS
from tests.serving.test_repository import TRITON_CONFIG

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

OPTIONS = {"id": "a", "parameters": {"priority": 1, "timeout": 10**7, "binary_data_output": False}}
STEP = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
REQUESTS = {
    "scale": json_request({"x": X}, outputs=[{"name": "y", "parameters": {"classification": 2}}], **OPTIONS),
    "floats": json_request({"in_x": np.array([np.nan, -np.inf, 1], np.float32)}),
    "text": json_request({"in_x": np.array(["a", "NaN"], object)}),
    "encoder": json_request({"ids": np.arange(5), "ids.lod": np.array([0, 2, 5])}),
    "total": json_request({"id": np.array([1])}, parameters=STEP),
}
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2**31, 2**63, 2**70, "BYTES", "BOOL", "BF16", "x", "\ud800"])
    | st.integers(0, 6)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "data", ""]), inner),
    max_leaves=4,
)


@st.composite
def with_a_value_changed(draw, value):
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 9)) == 9:
        return draw(VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)) == 9:
        del copy[key]
    else:
        copy[key] = draw(with_a_value_changed(value[key]))
    return copy


@st.composite
def damaged(draw, valid):
    data = bytearray(valid)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


def message(rows):
    request = service_pb2.ModelInferRequest(model_name="scale", id="a")
    request.inputs.add(name="x", datatype="FP32", shape=[rows, 4])
    request.outputs.add(name="y").parameters["classification"].int64_param = 1
    request.raw_input_contents.append(bytes(16 * rows))
    return request.SerializeToString()


@pytest.fixture
def post(server):
    with contextlib.closing(http.client.HTTPConnection(server.http_address(), timeout=60)) as connection:

        def send(model, body, headers):
            connection.request("POST", f"/v2/models/{model}/infer", body, headers)
            response = connection.getresponse()
            content = response.read()
            assert response.status in (200, 400, 403, 413, 503), content
            assert response.status == 200 or not INTERNALS.search(json.loads(content)["error"])
            return response.status

        yield send


def test_the_requests_are_valid_before_the_damage(post):
    assert {post(model, json.dumps(request), {}) for model, request in REQUESTS.items()} == {200}


@seeded
@given(model=st.sampled_from(list(REQUESTS)), data=st.data())
def test_json_with_any_value_anywhere(post, model, data):
    post(model, json.dumps(data.draw(with_a_value_changed(json.loads(json.dumps(REQUESTS[model]))))), {})


@seeded
@given(body=damaged(binary_request("x", X)[0]))
def test_damaged_binary_bodies(post, body):
    post("scale", body, binary_request("x", X)[1])


def test_damaged_grpc_messages(server):
    with grpc.insecure_channel(server.grpc_address()) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

        @seeded
        @given(head=damaged(message(2000)[:80]), short=damaged(message(1)), long=st.booleans())
        def check(head, short, long):
            outcome = infer.future(head + message(2000)[80:] if long else short)
            assert outcome.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED")

        check()


@seeded
@given(damaged(TRITON_CONFIG.encode()))
def test_damaged_configurations(data):
    try:
        config = parse_pbtxt(data)
    except ConfigError:
        return
    assert config.max_batch_size >= 0


@seeded
@given(st.lists(st.floats(width=32), min_size=1, max_size=8))
def test_json_numbers_are_read_exactly(values):
    array = np.array(values, np.float32)
    request = http_codec.decode_request(json.dumps(json_request({"x": array})).encode(), None, Limits())
    np.testing.assert_array_equal(request.inputs[0].data, array, strict=True)


def test_binary_tensors_are_views_of_the_bytes_received():
    body, headers = binary_request("x", X)
    request = http_codec.decode_request(body, int(*headers.values()), Limits())
    assert np.shares_memory(request.inputs[0].data, np.frombuffer(body, np.uint8))
    data = message(2000)
    request = grpc_codec.Decoder(Limits()).decode(data)[2]
    assert np.shares_memory(request.inputs[0].data, np.frombuffer(data, np.uint8))
