"""`tensorbind.ort.InferenceSession` beside onnxruntime's, with the same arguments.

The sides are timed in turns, once their results agree. Threads are onnxruntime's default unless a row says
otherwise, and Silero has one, as in its own package. The cross-encoder is Optimum's export of
ms-marco-MiniLM-L6-v2. Its four padded batches have seeded random tokens, whose lengths are log-normal with a
median of 20 and a sigma of 0.7. Batches with no padding are 8 rows of 32 tokens. The four threads share one
single-threaded session of all-MiniLM-L6-v2.

The libraries are unmodified, and run end to end on the CPU's build of onnxruntime, once before `install()`
and once after it. chromadb embeds 32 texts of such lengths with `unpad=True`. RapidOCR reads a picture of
ten lines of text: rapidocr_onnxruntime 1.4 with PP-OCRv4, and rapidocr 3.10 with PP-OCRv6.
"""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import tensorbind.ort
from models import public, stock
from scripts.benchmarks.measure import Report, in_turns, scaled
from scripts.benchmarks.openvino_peer import PROGRAMS, agree
from scripts.benchmarks.workloads import WORKLOADS, Feed
from tests.ort import peers
from tests.support import graphs

SIDES = {"tensorbind": tensorbind.ort.InferenceSession, "onnxruntime": onnxruntime.InferenceSession}
MEASURE, NO_LOSS = "speed over onnxruntime's", 0.98
# The library, the size of its job, the rounds, the target and the title.
LIBRARIES = (
    ("chromadb", 32, 5, 4, "chromadb's default embedder, with unpad=True"),
    ("rapidocr_onnxruntime", 10, 5, 1.3, "RapidOCR with PP-OCRv4, a page"),
    ("rapidocr", 10, 5, 1.3, "RapidOCR with PP-OCRv6, a page"),
)


def run(report: Report) -> None:
    def add(work: str, target: float, unit: str, seconds: dict[str, float]) -> None:
        speed, readings = (
            seconds["onnxruntime"] / seconds["tensorbind"],
            {side: seconds[side] for side in SIDES},
        )
        report.add(work, MEASURE, speed, at_least=target, unit=unit, readings=scaled(readings, unit))

    random, reranker = np.random.default_rng(0), stock.cross_encoder() / "model.onnx"
    lengths = np.clip(random.lognormal(np.log(20), 0.7, (4, 32)).round(), 3, 512).astype(int)
    padded, full = [_tokens(each, random) for each in lengths], [_tokens(np.full(8, 32), random)]
    add("Cross-encoder, padded batches of 32", 2.2, "ms", _times(reranker, padded, rounds=5, pause=0.1))
    with tempfile.TemporaryDirectory() as folder:
        peers.lay_out_models(Path(folder))
        for library, size, rounds, target, work in LIBRARIES:
            arguments = PROGRAMS / "library_side.py", folder, library, str(size), str(rounds)
            add(work, target, "ms", peers.run_clients(*arguments))
    for name, model in (("Cross-encoder", reranker), ("MiniLM", public.minilm())):
        add(f"{name}, no padding", NO_LOSS, "ms", _times(model, full, threads=1, rounds=31))
    silero = WORKLOADS["silero"]()
    add(silero.title, NO_LOSS, "µs", _times(silero.model, [silero.feed] * 20, threads=1, rounds=201))
    with ThreadPoolExecutor(4) as pool:
        feeds = [_tokens(np.full(1, 32), random)] * 8
        add(
            "MiniLM, four threads at once",
            NO_LOSS,
            "ms",
            _times(public.minilm(), feeds, 1, pool.map, rounds=31),
        )
    weights = random.random((64, 64), np.float32)
    product = graphs.model("(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=weights)
    add("MatMul on [1, 64]", 0.9, "µs", _times(product, [{"x": weights[:1]}] * 200, rounds=101))


def _tokens(lengths: np.ndarray, random: np.random.Generator) -> Feed:
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = random.integers(1000, 30_000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}


def _times(
    model: Path | bytes, feeds: Sequence[Feed], threads: int = 0, each: Callable[..., Any] = map, **turns: Any
) -> dict[str, float]:
    """Each side's seconds for one of `feeds`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    runs = {
        side: partial(kind(model, options, ["CPUExecutionProvider"]).run, None)
        for side, kind in SIDES.items()
    }
    found, expected = (run(feeds[0]) for run in runs.values())
    if not all(agree(*pair, 1e-3) for pair in zip(found, expected, strict=True)):
        raise AssertionError("The stand-in's results differ from onnxruntime's.")
    seconds = in_turns({side: lambda run=run: list(each(run, feeds)) for side, run in runs.items()}, **turns)
    return {side: total / len(feeds) for side, total in seconds.items()}
