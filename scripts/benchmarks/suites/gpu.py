"""The Predictor on a GPU beside `session.run`, hand-written IOBinding and PyTorch eager.

The *floor* is onnxruntime replaying a CUDA graph on data that is already on the card. ResNet-50 (float16) and
the MiniLM-sized encoder have seeded weights; the detector is PP-OCRv4. All onnxruntime sides have the same
provider options. tensorbind has `cuda_graphs="auto"` and uses `copy_from_cpu`, `run` and `copy_to_cpu`; at
batch 32 three clones take turns through `run_async`. Every side's result is checked against the CPU's.
"""

import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch  # Before onnxruntime's CUDA provider starts, so that both use one cuDNN.
from cuda.bindings import runtime

import tensorbind as tb
from models import public, seeded, seeded_torch
from scripts.benchmarks.measure import REHEARSAL, Report, in_turns, scaled
from tensorbind.memory.cuda.allocator import allocator_for
from tensorbind.memory.cuda.context import driver
from tensorbind.place import PINNED
from tensorbind.runtime import options
from tensorbind.runtime.environment import ort
from tensorbind.runtime.plain import plain_session
from tests.support import graphs

Feed = dict[str, np.ndarray]
DEVICE = "cuda:0"
# PyTorch has no CUDA build that runs on the mock.
TORCH_DEVICE = "cpu" if REHEARSAL else DEVICE
BATCH = 2 if REHEARSAL else 32
rng = np.random.default_rng(0)


@dataclass
class Work:
    name: str
    model: bytes | Path
    feed: Callable[[int], Feed]
    eager: Callable[..., torch.Tensor]

    def config(self) -> tb.Config:
        return tb.Config(self.model, device=DEVICE, cuda_graphs="auto")

    def expected(self, feed: Feed) -> np.ndarray:
        return plain_session(tb.Config(self.model)).run(None, feed)[0]


def run(report: Report) -> None:
    side, page = (16, 32) if REHEARSAL else (224, 640)
    resnet = seeded.resnet50(float16=True, side=side, **({"depths": (1, 1)} if REHEARSAL else {}))
    detector = public.ppocr_detector()
    eager = partial(seeded_torch.eager, device=TORCH_DEVICE)
    works = [
        Work("ResNet-50", resnet, lambda n: _pictures(n, side), eager(resnet)),
        Work("Encoder", seeded.encoder(), _sentences, seeded_torch.encoder(TORCH_DEVICE)),
        Work("PP-OCR", detector, lambda n: _pages(n, page), eager(detector)),
    ]
    parts = [partial(part, work=work) for part in (_latency, _throughput) for work in works]
    parts += [_transfers, partial(_torch_to_torch, work=works[0]), partial(_flat_memory, work=works[1])]
    failures = 0
    for part in parts:  # Time on a card is short, so one failure does not cost the other figures.
        try:
            part(report)
        except Exception:
            traceback.print_exc()
            failures += 1
    if failures:
        raise SystemExit(f"{failures} of {len(parts)} parts failed.")


def _pictures(batch: int, side: int) -> Feed:
    return {"x": rng.random((batch, 3, side, side), np.float32).astype(np.float16)}


def _pages(batch: int, side: int) -> Feed:
    """Lines of specks, which the detector takes for text. On plain noise it gives only zeros."""
    specks = np.kron(rng.random((batch, 1, side // 2, side // 2)) < 0.4, np.ones((2, 2)))
    lines = np.isin(np.arange(side) % 32, range(8, 20))[:, None]
    return {"x": np.repeat(1 - 2 * specks * lines, 3, axis=1).astype(np.float32)}


def _sentences(batch: int, length: int = 8 if REHEARSAL else 128) -> Feed:
    ids = rng.integers(0, seeded.ENCODER_VOCABULARY, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


class ByHand:
    """IOBinding bound once to device memory, with or without onnxruntime's own graph."""

    def __init__(self, work: Work, feed: Feed, expected: np.ndarray, *, graph: bool) -> None:
        providers = options.providers(work.config(), tb.Place(DEVICE), None, graphs=graph)
        self._session = ort().InferenceSession(work.model, providers=providers, enable_fallback=0)
        self.binding = self._session.io_binding()
        on_device = partial(ort().OrtValue.ortvalue_from_numpy, device_type="cuda", device_id=0)
        self._inputs = {name: on_device(data) for name, data in feed.items()}
        self._output = on_device(np.zeros_like(expected))
        for name, value in self._inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        self.binding.bind_ortvalue_output(self._session.get_outputs()[0].name, self._output)

    def resident(self) -> Any:
        self._session.run_with_iobinding(self.binding)
        return self._output

    def from_host(self, feed: Feed) -> np.ndarray:
        for name, data in feed.items():
            self._inputs[name].update_inplace(data)
        return self.resident().numpy()


def _peers(work: Work, feed: Feed, expected: np.ndarray) -> dict[str, Callable[[], Any]]:
    session, bound = plain_session(work.config()), ByHand(work, feed, expected, graph=False)

    @torch.inference_mode()
    def eager() -> torch.Tensor:
        return work.eager(**{name: torch.from_numpy(x).to(TORCH_DEVICE) for name, x in feed.items()}).cpu()

    return {
        "session.run": lambda: session.run(None, feed)[0],
        "IOBinding": lambda: bound.from_host(feed),
        "PyTorch eager": eager,
        "floor": ByHand(work, feed, expected, graph=True).resident,
    }


def _check(contenders: dict[str, Callable[[], Any]], expected: np.ndarray) -> None:
    """Float16 and TF32 round differently from the CPU, so allow an error of 5% of the result's norm."""
    for name, contender in contenders.items():
        for _ in range(4):  # Far enough to replay a graph.
            result = contender()
        values = result.cpu() if isinstance(result, torch.Tensor) else result
        values = values.numpy() if hasattr(values, "numpy") else np.asarray(values)
        wanted = expected.astype(np.float64)
        if not (error := np.linalg.norm(values - wanted) / np.linalg.norm(wanted)) <= 0.05:
            raise AssertionError(f"{name} differs from the CPU by {error:.3g} of the result's norm.")


def _latency(report: Report, work: Work) -> None:
    feed = work.feed(1)
    expected = work.expected(feed)
    predictor = tb.create_predictor(work.config())
    inputs = [(predictor.get_input_handle(name), data) for name, data in feed.items()]
    output = predictor.get_output_handle(predictor.get_output_names()[0])

    def handles() -> np.ndarray:
        for handle, data in inputs:
            handle.copy_from_cpu(data)
        predictor.run()
        return output.copy_to_cpu()

    contenders = {"tensorbind": handles} | _peers(work, feed, expected)
    _check(contenders, expected)
    seconds = in_turns(contenders, rounds=15, calls=30)
    name, ours, readings = f"{work.name}, batch 1", seconds["tensorbind"], scaled(seconds, "ms")
    report.add(
        name,
        "speed over session.run's",
        seconds["session.run"] / ours,
        at_least=2,
        unit="ms",
        readings=readings,
    )
    report.add(name, "time over the floor's", ours / seconds["floor"], at_most=1.15)


def _throughput(report: Report, work: Work) -> None:
    feed, batches = work.feed(BATCH), 4 if REHEARSAL else 12
    expected = work.expected(feed)
    first = tb.create_predictor(work.config())
    lanes = [first, first.clone(), first.clone()]

    def overlapped() -> np.ndarray:
        in_flight: deque[Any] = deque()
        for batch in range(batches):
            if len(in_flight) == len(lanes):
                in_flight.popleft().result()
            in_flight.append(lanes[batch % len(lanes)].run_async(feed))
        return next(iter([future.result() for future in in_flight][-1].values()))

    def repeated(call: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: deque((call() for _ in range(batches)), maxlen=1).pop()

    peers = _peers(work, feed, expected)
    _check({"tensorbind": overlapped} | peers, expected)
    seconds = in_turns({"tensorbind": overlapped} | {n: repeated(c) for n, c in peers.items()}, rounds=3)
    name, ours = f"{work.name}, batch {BATCH}", seconds["tensorbind"]
    readings = scaled({side: total / batches for side, total in seconds.items()}, "ms")
    report.add(
        name,
        "share of the floor's throughput",
        seconds["floor"] / ours,
        at_least=0.9,
        unit="ms",
        readings=readings,
    )
    report.add(name, "speed over session.run's", seconds["session.run"] / ours, at_least=1.5)


def _transfers(report: Report) -> None:
    data = rng.random((4096, 256 if REHEARSAL else 4096), np.float32)
    pinned, on_device = tb.Tensor(place="pinned"), tb.Tensor(data.shape, "float32", DEVICE)
    pinned.copy_from_cpu(data)
    target = on_device.data_ptr()

    def upload(source: int) -> None:
        direction = runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        statuses = (
            *runtime.cudaMemcpy(target, source, data.nbytes, direction),
            *runtime.cudaStreamSynchronize(0),
        )
        if any(statuses):
            raise RuntimeError(f"The peer's copy failed: {statuses}")

    # The model reads one element, so a run is all transfer.
    text = "(float[n, m] x) => (float[1, 1] y) { y = Slice(x, zero, one) }"
    source = graphs.model(text, zero=np.zeros(2, np.int64), one=np.ones(2, np.int64))
    viewed, copied = (tb.create_predictor(tb.Config(source, device=DEVICE)) for _ in range(2))
    viewed.get_input_handle("x").reshape(data.shape)
    viewed.get_input_handle("x").mutable_data("cpu")[:] = data
    contenders = {
        "tensorbind mutable_data": viewed.run,
        "tensorbind copy_from_cpu": lambda: copied.get_input_handle("x").copy_from_cpu(data) or copied.run(),
        "pinned copy": partial(upload, pinned.data_ptr()),
        "pageable copy": partial(upload, data.ctypes.data),
    }
    seconds = in_turns(contenders, calls=5)
    for predictor in viewed, copied:
        np.testing.assert_array_equal(predictor.get_output_handle("y").copy_to_cpu(), data[:1, :1])
    share = seconds["pinned copy"] / seconds["tensorbind mutable_data"]
    work, readings = "64 MiB through mutable_data", scaled(seconds, "ms")
    report.add(work, "share of the pinned bandwidth", share, at_least=0.9, unit="ms", readings=readings)
    gain = seconds["pageable copy"] / seconds["tensorbind copy_from_cpu"]
    report.add("64 MiB through copy_from_cpu", "speed over a pageable copy's", gain, at_least=1)


def _torch_to_torch(report: Report, work: Work) -> None:
    feed = work.feed(1)
    expected = work.expected(feed)
    if REHEARSAL:
        source, from_dlpack, await_producer = tb.Tensor(place=DEVICE), tb.from_dlpack, lambda: None
        source.copy_from_cpu(feed["x"])
    else:
        source, from_dlpack = torch.from_numpy(feed["x"]).to(DEVICE), torch.from_dlpack
        await_producer = torch.cuda.current_stream().synchronize
    bound = ByHand(work, feed, expected, graph=False)
    bound.binding.bind_input("x", "cuda", 0, feed["x"].dtype, feed["x"].shape, source.data_ptr())
    predictor = tb.create_predictor(work.config().replace(cuda_graphs=False))
    predictor.get_input_handle("x").share_external_data(source)
    output = predictor.get_output_handle(predictor.get_output_names()[0])

    def by_hand() -> Any:
        await_producer()  # Without it the run may read a half-written input.
        return bound.resident()

    contenders = {"tensorbind": lambda: predictor.run() and from_dlpack(output), "IOBinding": by_hand}
    _check(contenders, expected)
    readings = scaled(in_turns(contenders, rounds=41, calls=30), "µs")
    extra = readings["tensorbind"] - readings["IOBinding"]
    report.add(
        "PyTorch in and out", "µs more than IOBinding", extra, at_most=20, unit="µs", readings=readings
    )


def _flat_memory(report: Report, work: Work) -> None:
    predictor = tb.create_predictor(work.config())
    feeds = [_sentences(1, length) for length in range(8, 11 if REHEARSAL else 58)]
    held = []
    for passes in 5, 1 if REHEARSAL else 200:
        for feed in feeds * passes:
            predictor.predict(feed)
        held.append(np.array([driver().used_bytes(0), allocator_for(PINNED).reserved]) / 2**20)
    for kind, growth in zip(("device", "pinned"), held[1] - held[0], strict=True):
        report.add("10,000 runs over 50 shapes", f"growth of {kind} memory in MiB", float(growth), at_most=1)
