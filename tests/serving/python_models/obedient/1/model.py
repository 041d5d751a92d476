"""It evaluates each request's expression, and answers with the value: as JSON, unless it is a response."""

import enum
import json
import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

from . import words

Name = enum.Enum("Name", {"SCALE": "scale", "Y": "y", "VALUE": "value"}, type=str)


def call(model, outputs, decoupled=False, **inputs):
    tensors = [pb_utils.Tensor(name, value) for name, value in inputs.items()]
    request = pb_utils.InferenceRequest(model_name=model, inputs=tensors, requested_output_names=outputs)
    return request.exec(decoupled=decoupled)


def values(response):
    return [tensor.as_numpy().tolist() for tensor in response.output_tensors()]


def until(condition):
    while not condition():
        time.sleep(0.002)


class TritonPythonModel:
    def initialize(self, args):
        self.args = args
        pb_utils.Logger.log_info("first line\nsecond line")

    def execute(self, requests):
        return [self.answer(request, requests) for request in requests]

    def answer(self, request, requests):
        code = pb_utils.get_input_tensor_by_name(request, "code").as_numpy().item()
        value = eval(code, globals() | locals() | {"os": os, "words": words})
        if isinstance(value, pb_utils.InferenceResponse | None):
            return value
        return pb_utils.InferenceResponse([pb_utils.Tensor("value", np.array([[json.dumps(value)]]))])

    def finalize(self):
        Path(self.args["model_repository"], f".finalized-{os.getpid()}").touch()
