"""Silero VAD with managed state, on one thread, in chunks of 32 ms.

One stream hears a six-second clip from a fresh state, with the code of the example, beside the usual
`session.run` loop. Then 64 streams each hear 16 chunks from their own part of the clip, through one
`Streams`: all together, and one at a time. The loop does the same, one at a time. The sides are timed in
turns, and must agree.
"""

import numpy as np

import tensorbind as tb
from examples import voice_detection
from models import public
from scripts.benchmarks.measure import Report, in_turns, scaled
from tests.models.sessions import cpu_session, voice_by_hand

STREAMS, CHUNKS = 64, 16


def run(report: Report) -> None:
    chunks = list(voice_detection.read_chunks(voice_detection.SAMPLE))
    _one_stream(report, chunks)
    _many_streams(report, np.concatenate(chunks))


def _one_stream(report: Report, chunks: list[np.ndarray]) -> None:
    session = cpu_session(public.silero_vad(), threads=1)
    detector = voice_detection.VoiceDetector(public.silero_vad())

    def managed() -> list[float]:
        detector.reset()
        return [detector.hear(chunk) for chunk in chunks]

    with detector.predictor:
        np.testing.assert_allclose(managed(), voice_by_hand(session, chunks), atol=1e-5)
        seconds = in_turns(
            {"tensorbind": managed, "session.run": lambda: voice_by_hand(session, chunks)}, rounds=61
        )
    report.add(
        "Silero VAD, per chunk",
        "time over the session.run loop's",
        seconds["tensorbind"] / seconds["session.run"],
        at_most=1.0,
        unit="µs",
        readings=scaled({name: total / len(chunks) for name, total in seconds.items()}, "µs"),
    )


def _many_streams(report: Report, sound: np.ndarray) -> None:
    session, rate = cpu_session(public.silero_vad(), threads=1), np.array(16_000)
    starts = 512 * (np.arange(CHUNKS)[:, None] + 2 * np.arange(STREAMS))
    windows = [[sound[None, start : start + 576] for start in step] for step in starts]

    def in_groups_of(size: int) -> list[list[np.ndarray]]:
        rows, found = [streams.open() for _ in range(STREAMS)], []
        for step in windows:
            inputs = [(row, {"input": window, "sr": rate}) for row, window in zip(rows, step, strict=True)]
            groups = (streams.step(dict(inputs[at : at + size])) for at in range(0, STREAMS, size))
            found.append([outputs["output"] for group in groups for outputs in group.values()])
        return found

    def by_hand() -> list[list[np.ndarray]]:
        states, found = [np.zeros((2, 1, 128), np.float32)] * STREAMS, []
        for step in windows:
            feeds = ({"input": w, "state": state, "sr": rate} for w, state in zip(step, states, strict=True))
            outputs, states = zip(*(session.run(None, feed) for feed in feeds), strict=True)
            found.append(outputs)
        return found

    with tb.Streams(tb.Config(public.silero_vad(), state="auto", threads=1)) as streams:
        sides = {"together": lambda: in_groups_of(STREAMS), "one at a time": lambda: in_groups_of(1)}
        for side in sides.values():
            np.testing.assert_allclose(side(), by_hand(), atol=1e-4)
        seconds = in_turns(sides | {"session.run": by_hand}, rounds=11)
    for peer in "one at a time", "session.run":
        report.add(
            f"{STREAMS} Silero streams, per chunk",
            f"speed over {peer}",
            seconds[peer] / seconds["together"],
            at_least=2.0,
            unit="µs",
            readings=scaled({name: seconds[name] / STREAMS / CHUNKS for name in ("together", peer)}, "µs"),
        )
