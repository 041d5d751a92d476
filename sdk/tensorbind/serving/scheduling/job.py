"""A request on its way through a model."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from tensorbind.pool.feed import Feed
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol.messages import InferRequest, InferResponse, RequestedOutput, SequenceStep
from tensorbind.serving.shared_memory import Window


@dataclass(slots=True, eq=False, kw_only=True)
class Job(Feed):
    request: InferRequest
    outputs: list[RequestedOutput]
    windows: dict[str, Window]
    """The shared memory that outputs go to."""
    shapes: Hashable = None
    """Equal for jobs that take the same time. None if that is not known."""
    priority: float = 0
    received: int = 0
    started: int = 0
    step: SequenceStep | None = None
    """Its place in a sequence, if the model keeps state."""
    state: Any = None
    """What the model keeps for the job's sequence: before the run, and after it if it succeeds."""
    state_bytes: int = 0
    outcome: InferResponse | RequestError | None = None
    settled: bool = False
    timer: asyncio.TimerHandle | None = None
    on_settled: Callable[[], None] | None = None
    future: "asyncio.Future[InferResponse]" = field(default_factory=asyncio.Future)
