"""Remembered templates, checked against the full decoder."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from tensorbind.serving import Limits
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol import request_templates
from tensorbind.serving.protocol.http_codec import decode_request
from tensorbind.serving.protocol.request_templates import MOST_TEMPLATES, RequestTemplateCache
from tests.serving import zoo
from tests.serving.clients import X, binary_request, call, json_request

LIMITS = Limits()
ENTRY = '"name":"x","datatype":"TYPE","shape":[1]'
BODIES = [
    '{"inputs":[{ENTRY,"data":@}]}',
    '{"inputs":[{ENTRY,"data":@},{ENTRY,"data": @}],"outputs":[{"name":"y"}],"parameters":{"priority":2}}',
    '{"inputs":[{ENTRY,"data":@}],"id":"mine"}',
    '{"inputs":[{ENTRY,"data":@}],"parameters":{"sequence_id":3}}',
    '{"inputs":[{ENTRY,"data":@,"data":@}]}',
    '{"data":@,"inputs":[{ENTRY,"data":@}]}',
    '{"data":@,"inputs":[{ENTRY,"data" :[0]}]}',
    '{"data":@,"inputs":[{ENTRY,"d\\u0061ta":[0]}]}',
    '{"inputs":[{ENTRY,"\\"data":@,"data":[[7]]}]}',
    '{"inputs":[{ENTRY,"data":@}],"other":NaN}',
]
ARRAYS = ["[0]", "[1]", "[2]", "[-1]", "[300]", "[1.5]", "[1e39]", "[1e999]", "[]", "[1,2]", "[1,]", "[01]"]
ARRAYS += ["[NaN]", "[true]", "[[3]]", '["a"]', f"[{10**30}]", f"[{10**39}.0]", f"[{9 * 10**36}.0]"]


def outcome(decode, *arguments):
    try:
        request = decode(*arguments)
    except RequestError as error:
        return str(error)
    inputs = [(t.name, t.datatype, t.shape, t.data.dtype, repr(t.data.tolist())) for t in request.inputs]
    return inputs, replace(request, inputs=[])


@pytest.mark.parametrize("datatype", ["FP32", "FP64", "UINT8", "INT64", "BOOL", "BYTES"])
def test_a_remembered_template_decodes_and_refuses_as_the_full_decoder_does(datatype):
    known, choose = RequestTemplateCache(LIMITS), random.Random(0).choice
    for pattern in BODIES * 60:
        first, *rest = pattern.replace("ENTRY", ENTRY).replace("TYPE", datatype).split("@")
        body = (first + "".join(choose(ARRAYS) + part for part in rest)).encode()
        assert outcome(known.decode, body, None) == outcome(decode_request, body, None, LIMITS), body


def test_a_repeated_template_skips_the_full_decoder_and_brings_its_own_values(monkeypatch):
    def bodies(x):
        body, headers = binary_request("x", x)
        return (json.dumps(json_request({"x": x})).encode(), None), (body, int(*headers.values()))

    known = RequestTemplateCache(LIMITS)
    earlier = [known.decode(*body) for body in bodies(X)]
    body, json_length = bodies(X)[1]
    for wrong in (body[:-1], body + b"\0"):
        with pytest.raises(RequestError):
            known.decode(wrong, json_length)
    monkeypatch.delattr(request_templates, "decode_request")
    for before, body in zip(earlier, bodies(X + 10), strict=True):
        np.testing.assert_array_equal(known.decode(*body).inputs[0].data, X + 10)
        np.testing.assert_array_equal(before.inputs[0].data, X)


def test_the_number_of_templates_is_bounded():
    known = RequestTemplateCache(LIMITS)
    for index in range(MOST_TEMPLATES + 9):
        known.decode(json.dumps(json_request({f"x{index}": X})).encode(), None)
    assert len(known) == MOST_TEMPLATES


def test_a_form_that_one_model_admitted_vouches_for_no_other_request(serve):
    server = serve({"m.onnx": zoo.scale(), "wide.onnx": zoo.scale(shape=("batch", 5))})
    for shift in range(3):
        good = json_request({"x": X + shift})
        answer = call(server, "/v2/models/m/infer", good).json()
        assert answer["outputs"][0]["data"] == (2 * (X + shift)).ravel().tolist()
        assert call(server, "/v2/models/wide/infer", good).status == 400
        assert call(server, "/v2/models/m/infer", {**good, "outputs": [{"name": "z"}]}).status == 400
        for bad in ({"x": X.astype(np.float64)}, {"x": X.T}, {"z": X}):
            assert call(server, "/v2/models/m/infer", json_request(bad)).status == 400
