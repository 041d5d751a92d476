"""The ranking pipeline as one function, for the peers. It runs in their environments."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


class Ranker:
    def __init__(self, export: Path) -> None:
        self.session = onnxruntime.InferenceSession(export / "model.onnx")
        self.tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(512)

    def __call__(self, query: str, passages: Sequence[str]) -> tuple[list[str], np.ndarray]:
        pairs = self.tokenizer.encode_batch([(query, passage) for passage in passages])
        feed = {
            "input_ids": np.array([pair.ids for pair in pairs]),
            "attention_mask": np.array([pair.attention_mask for pair in pairs]),
            "token_type_ids": np.array([pair.type_ids for pair in pairs]),
        }
        scores = self.session.run(None, feed)[0][:, 0]
        order = np.argsort(-scores, kind="stable")
        return [passages[index] for index in order], scores[order]
