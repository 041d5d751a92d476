"""Decoding 512 tokens on a GPU, beside the usual `session.run` loop on the same card.

The model has distilgpt2's graph and size with seeded weights, so nothing is downloaded. Both sides decode
greedily after a prompt of 8 tokens, copy the logits to the host, and are timed in turns. The loop's cache
travels to the host and back at every token; tensorbind's stays on the card. tensorbind's logits at every
step, and both sides' tokens, are checked against one pass over the whole text on the CPU.
"""

from itertools import islice

import numpy as np
from onnxruntime import InferenceSession

from examples import text_generation
from models import distilgpt2
from scripts.benchmarks.measure import REHEARSAL, Report, in_turns, scaled
from tensorbind import Predictor
from tests.models.sessions import cpu_session, greedy_by_hand, logits_in_steps

PROMPT = list(range(1000, 1008))
TOKENS = 8 if REHEARSAL else 512
# The logits have a standard deviation near 1, and the GPU multiplies in TF32.
TOLERANCE = 0.05


def run(report: Report) -> None:
    model = (
        distilgpt2.seeded(layers=2, heads=4, width=64, vocabulary=2000) if REHEARSAL else distilgpt2.seeded()
    )
    # The predictor comes first: it finds the CUDA libraries, or says why it cannot.
    with text_generation.load_predictor(model, "cuda") as predictor:
        session = InferenceSession(model, providers=["CUDAExecutionProvider"])
        if "CUDAExecutionProvider" not in session.get_providers():
            raise RuntimeError("The session.run loop fell back to the CPU, so it is no peer.")
        compare(report, model, predictor, session, TOKENS)


def compare(
    report: Report, model: bytes, predictor: Predictor, session: InferenceSession, count: int
) -> None:
    def managed(choose: text_generation.Chooser = text_generation.likeliest) -> list[int]:
        return list(islice(text_generation.generate(predictor, PROMPT, choose), count))

    def by_hand() -> list[int]:
        return greedy_by_hand(session, PROMPT, count)

    seen = []

    def record(logits: np.ndarray) -> int:
        seen.append(logits)
        return text_generation.likeliest(logits)

    reference = cpu_session(model)
    expected = _checked_logits(reference, managed(record))
    np.testing.assert_allclose(seen, expected, atol=TOLERANCE)
    _checked_logits(reference, by_hand())

    seconds = in_turns({"tensorbind": managed, "session.run": by_hand}, rounds=5)
    report.add(
        f"Decoding {count} tokens on a GPU",
        "speed over the session.run loop's",
        seconds["session.run"] / seconds["tensorbind"],
        at_least=1.5,
        unit="ms",
        readings=scaled(seconds, "ms"),
    )


def _checked_logits(reference: InferenceSession, tokens: list[int]) -> np.ndarray:
    """The CPU's logits before each token. Rounding may break a tie, so a token need only be near the top."""
    [logits] = logits_in_steps(reference, [np.array([PROMPT + tokens[:-1]])])
    logits = logits[0, len(PROMPT) - 1 :]
    np.testing.assert_allclose(logits[np.arange(len(tokens)), tokens], logits.max(axis=1), atol=2 * TOLERANCE)
    return logits
