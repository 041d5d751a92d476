"""It keeps a total for each sequence. A step of 0 kills it."""

import os
from collections import defaultdict

import numpy as np
import triton_python_backend_utils as pb_utils

totals = defaultdict(int)


class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
        assert given["ID"] == request.correlation_id()
        assert given["START"] == bool(request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
        if not given["step"]:
            os._exit(3)
        totals[given["ID"]] = given["step"] + (0 if given["START"] else totals[given["ID"]])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("total", np.int32([totals[given["ID"]]]))])]
