"""The tokens of the query with each passage, packed one pair after another with no padding."""

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

MAX_TOKENS = 512
MAX_PASSAGES = 1000


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(f"{pb_utils.get_model_dir()}/tokenizer.json")
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        [query], passages = (texts(request, name) for name in ("query", "passages"))
        if not 0 < len(passages) <= MAX_PASSAGES:
            message = f"Send 1 to {MAX_PASSAGES} passages, not {len(passages)}."
            return pb_utils.InferenceResponse(
                error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            )
        pairs = [self.tokenizer.encode(query, passage) for passage in passages]
        outputs = {
            "ids": np.concatenate([pair.ids for pair in pairs]),
            "segments": np.concatenate([pair.type_ids for pair in pairs]),
            "offsets": np.cumsum([0, *map(len, pairs)]),
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])


def texts(request, name):
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return [text.decode(errors="replace") for text in tensor.as_numpy()]
