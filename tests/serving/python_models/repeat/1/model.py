"""It counts to `count` on a thread of its own. A count of -1 raises, and one of -2 forgets the request."""

import threading

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            if given["count"] == -1:
                raise ValueError("cannot count backwards")
            threading.Thread(target=self.count, args=[request.get_response_sender()], kwargs=given).start()

    def count(self, sender, count, width=4):
        if count == -2:
            return
        for number in range(count):
            if sender.is_cancelled():
                break
            sender.send(
                pb_utils.InferenceResponse([pb_utils.Tensor("x", np.full((1, width), number, np.float32))])
            )
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
