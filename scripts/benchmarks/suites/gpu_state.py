"""Decoding 512 tokens on a GPU, beside the usual `session.run` loop on the same card.

The model is a float32 GPT-2 of distilgpt2's size with seeded weights, so nothing is downloaded. Both sides
decode greedily after a prompt of 8 tokens, copy the logits to the host, and are timed in turns. The loop's
cache travels to the host and back at every token. `Generator`'s stays on the card, and is appended to in
place. Both sides' tokens are checked against one pass over the whole text on the CPU.
"""

import numpy as np
from onnxruntime import InferenceSession

from models import seeded
from scripts.benchmarks.measure import REHEARSAL, Report, in_turns, scaled
from tensorbind.generation import Generator
from tests.models.sessions import DecodingLoop, cpu_session

PROMPT = list(range(1000, 1008))
TOKENS = 8 if REHEARSAL else 512
# The logits have a standard deviation near 1, and the GPU multiplies in TF32.
TOLERANCE = 0.1


def run(report: Report) -> None:
    model = seeded.decoder(layers=2, heads=4, width=64, vocabulary=2000) if REHEARSAL else seeded.decoder()
    # The generator comes first: it finds the CUDA libraries, or says why it cannot.
    with Generator(model, device="cuda", cuda_graphs=True) as generator:
        session = InferenceSession(model, providers=["CUDAExecutionProvider"])
        if "CUDAExecutionProvider" not in session.get_providers():
            raise RuntimeError("The session.run loop fell back to the CPU, so it is no peer.")
        sides = {
            "tensorbind": lambda: generator.generate(PROMPT, max_new_tokens=TOKENS),
            "session.run": lambda: DecodingLoop(session).greedy(PROMPT, TOKENS),
        }
        for side in sides.values():
            _check(model, side())
        seconds = in_turns(sides, rounds=5)
    report.add(
        f"Decoding {TOKENS} tokens on a GPU",
        "speed over the session.run loop's",
        seconds["session.run"] / seconds["tensorbind"],
        at_least=2.0,
        unit="ms",
        readings=scaled(seconds, "ms"),
    )


def _check(model: bytes, tokens: list[int]) -> None:
    """Rounding may break a tie, so a token need only be near the top."""
    logits = DecodingLoop(cpu_session(model)).step([PROMPT + tokens[:-1]])[0, len(PROMPT) - 1 :]
    np.testing.assert_allclose(logits[np.arange(TOKENS), tokens], logits.max(axis=1), atol=TOLERANCE)
