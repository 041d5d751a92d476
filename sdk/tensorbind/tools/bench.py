"""Time a model beside plain `session.run`."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbind.config import Config
from tensorbind.memory.cuda.stream import Stream
from tensorbind.pool import PredictorPool
from tensorbind.predictor import Predictor, create_predictor
from tensorbind.runtime.plain import plain_session
from tensorbind.tools.by_hand import ByHand
from tensorbind.tools.clients import predicting, resetter
from tensorbind.tools.inputs import InputsLike, Sample, one_of_each_shape, samples_for
from tensorbind.tools.operators import OperatorCost, profile_operators
from tensorbind.tools.sources import Source, config_of
from tensorbind.tools.timing import Client, Turn, check_seconds, in_turns, machine_is_busy, take_turn

_ROUNDS = 10
_SHARE_FOR_PHASES = 0.15
_SHARE_FOR_WARMING = 0.05


@dataclass(frozen=True)
class Speed:
    """Latency of one call, and calls per second over all clients."""

    calls: int
    throughput: float
    mean_ms: float
    min_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    max_ms: float


@dataclass(frozen=True)
class Phases:
    """Median times of one client that uses the handles and waits for the device after each step."""

    copy_in_ms: float
    compute_ms: float
    copy_out_ms: float


@dataclass(frozen=True)
class Case:
    """The figures for one set of shapes."""

    shapes: dict[str, list[int]]
    generated: tuple[str, ...]
    tensorbind: Speed
    session_run: Speed | None
    speedup: float | None
    """Our throughput over that of `session.run`: the median over the rounds."""
    no_session_run: str | None
    """Why there is nothing to compare with."""
    phases: Phases
    operators: list[OperatorCost] | None


@dataclass(frozen=True)
class Benchmark(Case):
    """Its own figures are those of the first of `cases`."""

    device: str
    threads: int
    clients: int
    busy_machine: bool
    cases: list[Case]


def bench_model(
    source: Source,
    inputs: InputsLike = None,
    *,
    seconds: float = 5.0,
    clients: int | None = None,
    profile: bool = False,
    on_step: Callable[[str], None] = lambda step: None,
) -> Benchmark:
    """Time `predict` and `session.run` in turns, for about `seconds` in all. Missing inputs are generated.

    `clients` call at the same time, each on its own member of a pool. None is the Config's pool size, or 1.
    Inputs of several shapes share the time, and each shape gets its own figures.
    """
    check_seconds(seconds)
    busy = machine_is_busy(seconds / 10)
    config = config_of(source).replace(profile=None)
    with ExitStack() as loaded:
        size = (config.pool_size or 1) if clients is None else clients
        pool = loaded.enter_context(PredictorPool(config, size))
        members = [pool.retrieve(index) for index in range(size)]
        first = members[0]
        samples = one_of_each_shape(first, samples_for(first, inputs, generate=True))
        config = config.replace(device=str(first.place()), threads=first.threads())
        session = None if config.ragged else plain_session(config)
        share, timed = seconds / len(samples), []
        for number, sample in enumerate(samples, 1):
            on_step(f"Timing for {share:.3g} s" + f" ({number} of {len(samples)})" * (len(samples) > 1))
            timed.append(_time(members, session, sample, share * (1 - _SHARE_FOR_PHASES)))
        del session

    cases = []
    for sample, figures in zip(samples, timed, strict=True):
        phases = _phases(config, sample, share * _SHARE_FOR_PHASES)
        if profile:
            on_step("Profiling the operators")
        operators = profile_operators(config, sample, share / 4) if profile else None
        cases.append(Case(sample.shapes(), sample.generated, *figures, phases, operators))
    threads = pool.threads()
    return Benchmark(
        **vars(cases[0]), device=config.device, threads=threads, clients=size, busy_machine=busy, cases=cases
    )


def _time(
    members: Sequence[Predictor], session: Any, sample: Sample, seconds: float
) -> tuple[Speed, Speed | None, float | None, str | None]:
    peer, no_peer = _session_run(session, members[0], sample)
    contenders = [[predicting(member, sample) for member in members]]
    contenders += [[peer] * len(members)] if peer else []
    for contender in contenders:
        take_turn(contender, seconds * _SHARE_FOR_WARMING / len(contenders))
    rounds = list(in_turns(contenders, seconds * (1 - _SHARE_FOR_WARMING), _ROUNDS))
    ours = _speed([turns[0] for turns in rounds])
    if not peer:
        return ours, None, None, no_peer
    speedup = statistics.median(own.rate / theirs.rate for own, theirs in rounds)
    return ours, _speed([turns[1] for turns in rounds]), speedup, None


def _session_run(session: Any, predictor: Predictor, sample: Sample) -> tuple[Client | None, str | None]:
    if session is None:
        return None, "session.run cannot take packed sequences."
    feed: dict[str, Any] = dict(sample.values)
    if predictor.state_pairs():
        sample.run(predictor)
        feed = ByHand(predictor, [each.name for each in session.get_inputs()]).completed(sample).values
    run = session.run
    try:
        run(None, feed)
    except Exception as error:  # onnxruntime's errors share no base class.
        return None, f"session.run cannot run this model: {error}"
    return Client(lambda: run(None, feed)), None


def _speed(turns: Sequence[Turn]) -> Speed:
    milliseconds = np.concatenate([turn.latencies for turn in turns]) * 1000
    throughput = len(milliseconds) / sum(turn.seconds for turn in turns)
    quantiles = np.percentile(milliseconds, [0, 50, 90, 99, 100]).tolist()
    return Speed(len(milliseconds), throughput, float(milliseconds.mean()), *quantiles)


def _phases(config: Config, sample: Sample, seconds: float) -> Phases:
    on_gpu = config.device.startswith("cuda")
    stream = Stream.create(int(config.device.partition(":")[2])) if on_gpu else None
    readings = []
    with create_predictor(config, stream=stream) as predictor:
        inputs = [(predictor.get_input_handle(name), value) for name, value in sample.values.items()]
        lods = [(predictor.get_input_handle(name), lod) for name, lod in sample.lods.items()]
        present = [name for name, value in sample.run(predictor).items() if value is not None]
        outputs = [predictor.get_output_handle(name) for name in present]

        def cycle() -> None:
            start = time.perf_counter()
            for handle, value in inputs:
                handle.copy_from_cpu(value)
            for handle, lod in lods:
                handle.set_lod(lod)
            if stream:
                stream.synchronize()
            filled = time.perf_counter()
            predictor.run()
            if stream:
                stream.synchronize()
            computed = time.perf_counter()
            for output in outputs:
                output.copy_to_cpu()
            readings.append((filled - start, computed - filled, time.perf_counter() - computed))

        take_turn([Client(cycle, resetter(predictor, sample))], seconds)
    return Phases(*(np.median(readings, axis=0) * 1000).tolist())
