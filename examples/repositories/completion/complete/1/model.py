"""Continues a prompt with the likeliest tokens, and sends each piece of text as soon as it is there.

Each request is one sequence of the decoder, which keeps its cache and runs the steps of all clients together.
"""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

DEFAULT_TOKENS = 60
AT_ONCE = 16
START = pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
END = pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END


class TritonPythonModel:
    def initialize(self, args):
        folder = Path(pb_utils.get_model_dir())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        settings = json.loads((folder / "config.json").read_text("utf-8"))
        self.end_of_text = settings["eos_token_id"]
        self.context = settings.get("n_positions") or settings["max_position_embeddings"]
        self.threads = ThreadPoolExecutor(AT_ONCE)

    def execute(self, requests):
        for request in requests:
            self.threads.submit(self.answer, request)

    def answer(self, request):
        sender, last = request.get_response_sender(), None
        try:
            given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            self.complete(sender, given["prompt"], given.get("max_tokens", DEFAULT_TOKENS))
        except pb_utils.TritonModelException as error:
            last = pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        sender.send(last, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def complete(self, sender, prompt, most):
        unseen = self.tokenizer.encode(prompt.decode(errors="replace")).ids or [self.end_of_text]
        if (room := self.context - len(unseen) - 1) < 1:
            raise pb_utils.TritonModelException(f"The prompt must have under {self.context - 1} tokens.")
        # A character can span several tokens, and the stream holds it back until it is whole.
        text, sequence, flags = DecodeStream(skip_special_tokens=True), uuid.uuid4().hex, START
        try:
            for _ in range(min(most, room)):
                if sender.is_cancelled():
                    break
                unseen, flags = [next_token(sequence, unseen, flags)], 0
                if unseen[0] == self.end_of_text:
                    break
                if piece := text.step(self.tokenizer, unseen[0]):
                    sender.send(
                        pb_utils.InferenceResponse([pb_utils.Tensor("text", np.array([piece], object))])
                    )
        finally:
            if flags != START:  # The protocol ends a sequence only with a step.
                next_token(sequence, unseen, END)


def next_token(sequence, unseen, flags):
    response = pb_utils.InferenceRequest(
        model_name="decoder",
        inputs=[pb_utils.Tensor("input_ids", np.array([unseen]))],
        requested_output_names=["logits"],
        correlation_id=sequence,
        flags=flags,
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return int(response.output_tensors()[0].as_numpy().argmax())
