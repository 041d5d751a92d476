"""The passages and their scores, the best first."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            passages = pb_utils.get_input_tensor_by_name(request, "passages").as_numpy()
            scores = pb_utils.get_input_tensor_by_name(request, "logits").as_numpy()[:, 0]
            order = np.argsort(-scores, kind="stable")
            outputs = [pb_utils.Tensor("ranked", passages[order]), pb_utils.Tensor("scores", scores[order])]
            responses.append(pb_utils.InferenceResponse(outputs))
        return responses
