"""The plain onnxruntime runs that models and examples are held to."""

import numpy as np
import onnxruntime

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def cpu_session(model, threads=0):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class DecodingLoop:
    """The usual way to step a decoder: make the mask and the positions, and feed the cache back."""

    def __init__(self, session, batch=1):
        self.session, self.length = session, 0
        self._inputs = {each.name for each in session.get_inputs()}
        self.cache = {
            past.name: np.zeros((batch, past.shape[1], 0, _width(past)), _DTYPES[past.type])
            for past in session.get_inputs()
            if past.name.startswith("past")
        }
        self._outputs = ["logits", *(name.replace("past_key_values", "present") for name in self.cache)]

    def step(self, ids):
        """The logits for [batch, new] tokens."""
        ids = np.asarray(ids, np.int64)
        (batch, new), start = ids.shape, self.length
        feed = {"input_ids": ids, **self.cache}
        if "attention_mask" in self._inputs:
            feed["attention_mask"] = np.ones((batch, start + new), np.int64)
        if "position_ids" in self._inputs:
            feed["position_ids"] = np.tile(np.arange(start, start + new), (batch, 1))
        logits, *present = self.session.run(self._outputs, feed)
        self.cache, self.length = dict(zip(self.cache, present, strict=True)), start + new
        return logits

    def greedy(self, prompt, count):
        tokens = []
        for _ in range(count):
            tokens.append(int(self.step([tokens[-1:] or prompt])[0, -1].argmax()))
        return tokens


def _width(past):
    return past.shape[3] if isinstance(past.shape[3], int) else 64  # onnxruntime-genai leaves it free.


def voice_by_hand(session, chunks):
    """The usual Silero loop: the probability of speech in each chunk of 512 samples at 16 kHz."""
    state, rate = np.zeros((2, 1, 128), np.float32), np.array(16_000, np.int64)
    window, probabilities = np.zeros((1, 576), np.float32), []
    for chunk in chunks:
        window[0, :64] = window[0, -64:]
        window[0, 64:] = chunk
        output, state = session.run(None, {"input": window, "state": state, "sr": rate})
        probabilities.append(output.item())
    return probabilities
