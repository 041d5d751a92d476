"""It has no config.pbtxt, and a coroutine for `execute`."""

import numpy as np
import triton_python_backend_utils as pb_utils
import words


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "text", "data_type": "TYPE_STRING", "dims": [-1]})
        config.add_output({"name": "loud", "data_type": "TYPE_STRING", "dims": [-1]})
        config.add_output({"name": "sizes", "data_type": "TYPE_INT32", "dims": [-1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        text = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        sizes = pb_utils.Tensor("x", np.vectorize(len)(text).astype(np.int32))
        call = pb_utils.InferenceRequest(
            model_name="two",
            inputs=[
                pb_utils.Tensor.from_dlpack("a", sizes.to_dlpack()),
                pb_utils.Tensor.from_dlpack("b", sizes),
            ],
            requested_output_names=["sum"],
        )
        twice = pb_utils.get_output_tensor_by_name(await call.async_exec(), "sum").as_numpy()
        twice //= 2
        loud = np.array([[item.upper() + words.SUFFIX for item in row] for row in text], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("loud", loud), pb_utils.Tensor("sizes", twice)])
