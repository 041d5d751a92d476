"""Greedy decoding on Optimum's stock export of SmolLM2-135M-Instruct, in float32.

In each turn a side goes back to a cache of the stated length, and decodes 8 tokens. The `session.run` loop
makes its mask and positions and feeds the cache back, and tensorbind has `state="auto"`. The eight streams
have caches of 32 to 60 tokens. onnxruntime-genai runs its own builder's float32 export in another process,
beside `Generator` on the stock export and on that one. Both sides get the same number of threads, and their
tokens must be equal.
"""

import json
import os
import subprocess
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from tokenizers import Tokenizer

import tensorbind as tb
from models import stock
from scripts.benchmarks.measure import Report, in_turns, scaled
from scripts.benchmarks.openvino_peer import PROGRAMS
from tensorbind.generation import Generator
from tests.models.sessions import DecodingLoop, cpu_session

TOKENS = 8
TEXT = "The old lighthouse keeper climbed the stairs, lit the lamp, and wrote the weather in his book. "
# Rows, cached tokens, and the target.
CASES = (1, 32, 1.2), (1, 1500, 1.4), (8, 512, 1.8)


def run(report: Report) -> None:
    text = Tokenizer.from_file(str(stock.smollm2() / "tokenizer.json")).encode(TEXT * 80).ids[:1500]
    config = tb.Config(stock.smollm2() / "model.onnx", state="auto", outputs={"logits": "last"})
    with tb.create_predictor(config) as predictor:
        predictor.predict({"input_ids": [text]})
        cache = predictor.get_state()
    for threads in 1, 2:
        add = partial(_add, report, "one thread" if threads == 1 else "two threads")
        with tb.create_predictor(config.replace(threads=threads)) as predictor:
            _beside_the_loop(add, predictor, cache, text)
            _streams(add, predictor, cache, text)
        _beside_genai(add, threads, text[:32])


def _beside_the_loop(add: Callable, predictor: tb.Predictor, cache: tb.SavedState, text: list[int]) -> None:
    loop = DecodingLoop(cpu_session(predictor.config().model, predictor.config().threads))
    for rows, length, target in CASES:
        start = {name: np.repeat(array[:, :, :length], rows, axis=0) for name, array in cache.items()}
        first = np.array(text[:rows])[:, None]
        predictor.set_state(start)

        def ours(length: int = length, first: np.ndarray = first) -> list:
            predictor.truncate_state(length)
            return _greedy(lambda ids: predictor.predict({"input_ids": ids})["logits"], first)

        def theirs(length: int = length, first: np.ndarray = first, start: dict = start) -> list:
            loop.cache, loop.length = {name: start[name] for name in loop.cache}, length
            return _greedy(lambda ids: loop.step(ids)[:, -1], first)

        work = "One stream" if rows == 1 else "A batch of eight"
        add(f"{work}, {length:,} cached", {"tensorbind": ours, "session.run": theirs}, rows, target)
    predictor.reset_state()


def _streams(add: Callable, predictor: tb.Predictor, cache: tb.SavedState, text: list[int]) -> None:
    with tb.Streams(predictor) as streams:
        lengths = {streams.open(): length for length in range(32, 64, 4)}
        for stream, length in lengths.items():
            stream.set_state({name: array[:, :, :length] for name, array in cache.items()})

        def decode(chosen: list[tb.Stream]) -> list:
            def step(ids: np.ndarray) -> np.ndarray:
                results = streams.step(
                    {s: {"input_ids": row[None]} for s, row in zip(chosen, ids, strict=True)}
                )
                return np.concatenate([each["logits"] for each in results.values()])

            for stream in chosen:
                stream.truncate(lengths[stream])
            return _greedy(step, np.array([[text[lengths[stream]]] for stream in chosen]))

        sides = {
            "together": lambda: decode(list(lengths)),
            "one at a time": lambda: [decode([stream])[0] for stream in lengths],
        }
        add("Eight streams", sides, 8, 3.5, rounds=3)


def _beside_genai(add: Callable, threads: int, prompt: list[int]) -> None:
    command = [stock.genai_python(), PROGRAMS / "genai_side.py", stock.smollm2_by_genai(), str(threads)]
    quiet, pipe = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}, subprocess.PIPE
    with subprocess.Popen(
        [*command, json.dumps(prompt)], stdin=pipe, stdout=pipe, text=True, env=quiet
    ) as peer:

        def theirs() -> list[int]:
            print(TOKENS, file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        for name, folder in {"stock": stock.smollm2(), "genai": stock.smollm2_by_genai()}.items():
            with Generator(folder, threads=threads) as generator:
                chat = generator.conversation()

                def ours(chat=chat) -> list[int]:
                    chat.tokens = list(prompt)
                    return chat.generate(max_new_tokens=TOKENS)

                add(f"Generator, {name} export", {"tensorbind": ours, "onnxruntime-genai": theirs}, 1, 0.95)


def _greedy(step: Callable[[np.ndarray], np.ndarray], first: np.ndarray) -> list:
    tokens = [first]
    for _ in range(TOKENS):
        tokens.append(step(tokens[-1]).argmax(-1)[:, None])
    return np.hstack(tokens).tolist()


def _add(
    report: Report,
    threads: str,
    work: str,
    sides: Mapping[str, Callable],
    rows: int,
    target: float,
    rounds: int = 7,
) -> None:
    np.testing.assert_array_equal(*(side() for side in sides.values()))
    (_, ours), (peer, theirs) = (seconds := in_turns(sides, rounds=rounds, pause=0.05)).items()
    readings = scaled({name: total / TOKENS / rows for name, total in seconds.items()}, "ms")
    measure = f"tokens a second over {peer}"
    report.add(
        f"{work}, {threads}", measure, theirs / ours, at_least=target, unit="ms a token", readings=readings
    )
