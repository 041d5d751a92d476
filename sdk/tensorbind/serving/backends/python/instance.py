"""One instance of a Python model: its process, and the requests that it has in hand."""

import asyncio
import itertools
import json
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from tensorbind.errors import ModelError
from tensorbind.serving.backends.python.calls import Calls
from tensorbind.serving.backends.python.process import Message, ModelProcess
from tensorbind.serving.backends.python.values import PlainResponse, from_plain, plain_response, to_plain
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.logs import log
from tensorbind.serving.protocol.messages import InferResponse
from tensorbind.serving.repository.plan import Plan
from tensorbind.serving.scheduling.job import Job


class Owner(Protocol):
    plan: Plan
    calls: Calls

    def outcome_of(self, job: Job, response: PlainResponse | None) -> InferResponse | RequestError: ...

    def finish(self, job: Job, outcome: InferResponse | RequestError) -> None: ...


class Instance:
    """What a pool's worker works with, in place of a predictor. A process that has died is started again."""

    def __init__(self, owner: Owner, index: int, seconds_to_finalize: float) -> None:
        self._owner, self._index, self._name = owner, index, owner.plan.name
        self._seconds_to_finalize = seconds_to_finalize
        self._numbers = itertools.count()
        # The requests that have yet to get their final response. Whoever takes one out answers it.
        self._open: dict[int, Job] = {}
        self._executing: dict[int, Job] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_closed = self._is_ready = self._was_refused_a_call = False
        self._starting = threading.Lock()
        self._spawn()

    def _spawn(self) -> None:
        self._replies: SimpleQueue[Message] = SimpleQueue()
        self._is_ready = False
        self.process = ModelProcess(partial(self._receive, self._replies))
        self.process.post("import", str(self._owner.plan.config.model), self._owner.plan.version)

    def complete(self, config: dict[str, Any]) -> str:
        """The configuration as JSON, after the model's `auto_complete_config`. It blocks."""
        return str(self._ask("complete", json.dumps(config)))

    def initialize(self, config: dict[str, Any]) -> None:
        """Begin to call the model's `initialize`. `until_ready` waits for it."""
        plan, device = self._owner.plan, self._owner.plan.devices[self._index]
        kind = "GPU" if "cuda" in device else "CPU"
        if any(group["kind"] == "KIND_MODEL" for group in config["instance_group"]):
            kind = "MODEL"
        self._arguments = {
            "model_config": json.dumps(config),
            "model_instance_kind": kind,
            "model_instance_name": f"{plan.name}_0_{self._index}",
            "model_instance_device_id": device.partition(":")[2] or "0",
            "model_repository": str(plan.folder),
            "model_version": plan.version,
            "model_name": plan.name,
        }
        self.process.post("initialize", self._arguments)

    def until_ready(self) -> None:
        self._ask()
        self._is_ready = True

    def revive(self) -> None:
        """Start the model again if its process has died. It blocks."""
        if self._is_ready and not self.process.has_ended:
            return
        with self._starting:
            if self._is_closed:
                raise RequestError("The server is shutting down.", Status.UNAVAILABLE)
            self.process.close(0)
            self._spawn()
        self.process.post("initialize", self._arguments)
        try:
            self.until_ready()
        except ModelError:
            raise RequestError(
                f"Model {self._name!r} has crashed, and does not start again.", Status.UNAVAILABLE
            ) from None

    def _ask(self, *message: Any) -> Any:
        if message:
            self.process.post(*message)
        kind, value, *_ = self._replies.get()
        if kind != "done":
            raise ModelError(value)
        return value

    def warm_up(self, inputs: dict[str, Any], outputs: list[str]) -> None:
        """Run one request that no client waits for. It blocks."""
        request = {
            "id": "",
            "inputs": inputs,
            "outputs": outputs,
            "parameters": {},
            "sequence": (1, 3),
            "timeout": 0,
        }
        self._was_refused_a_call = False
        try:
            responses = self._ask("execute", {next(self._numbers): request})
            cause = next((error[0] for _, error, _ in responses.values() if error), None)
        except ModelError as error:
            cause = str(error)
        if cause is not None and not self._was_refused_a_call:
            raise ModelError(f"model_warmup failed: {cause}")
        if cause is not None:
            log(logging.WARNING, "no warm-up, as it calls other models", model=self._name)

    def execute(self, jobs: list[Job], answered: set[Job]) -> None:
        """One call of the model's `execute`, which blocks. It gives an outcome to the jobs that it answers.

        If the call fails, it raises RequestError, and the model can no longer answer any of the jobs. Those
        that it has answered all the same are added to `answered`.
        """
        process, self._loop = self.process, jobs[0].future.get_loop()
        numbered = self._executing = {next(self._numbers): job for job in jobs}
        requests = {number: _plain_request(job) for number, job in numbered.items()}
        self._open.update(numbered)
        process.send("execute", requests)
        del requests
        for number, job in numbered.items():
            if job.future.cancelled():  # `abandon` may have come too early.
                process.send("cancel", number)
        kind, value = self._replies.get()
        if kind != "done":
            answered.update(job for number, job in numbered.items() if self._open.pop(number, None) is None)
            self._executing = {}
            raise RequestError(f"Model {self._name!r} failed. {value}", Status.INTERNAL)
        for number, response in value.items():
            if self._open.pop(number, None) is not None:
                numbered[number].outcome = self._owner.outcome_of(numbered[number], response)
        self._executing = {}
        if process.has_ended:
            self._fail_those_left_open()

    def abandon(self, job: Job) -> None:
        """Tell the model that nobody waits for this job any more. It does not block."""
        for number, other in self._open.copy().items():
            if other is job:
                self.process.post("cancel", number)

    def cancel(self) -> None:
        self.process.kill()

    def close(self) -> None:
        """Call the model's `finalize`, and end its process. It blocks."""
        with self._starting:
            self._is_closed = True
        self.process.close(self._seconds_to_finalize)

    def _receive(self, replies: SimpleQueue[Message], process: ModelProcess, message: Message) -> None:
        """On the reader's thread."""
        kind, *rest = message
        if kind == "done":
            replies.put(message)
        elif kind == "failed":
            summary, traceback, is_awaited = rest
            log(logging.ERROR, "Python model raised", model=self._name, cause=summary, traceback=traceback)
            if is_awaited:
                replies.put((kind, summary))
        elif kind == "log":
            log(rest[0], "Python model says", model=self._name, text=rest[1])
        elif kind == "response":
            self._respond(process, *rest)
        elif kind == "ended":
            self._ended(process, rest[0])
            replies.put((kind, f"Its process ended with status {rest[0]}."))
        elif kind == "is_ready":
            process.post("answer", rest[0], self._owner.calls.is_ready(*rest[1:]), True)
        elif kind == "call":
            self._call(process, *rest)
        else:
            self._on_loop(self._owner.calls.receive, process, kind, *rest)

    def _call(self, process: ModelProcess, number: int, given: dict[str, Any], streams: bool) -> None:
        given["inputs"] = [from_plain(*each) for each in given["inputs"]]  # Too slow for the event loop.
        if not self._on_loop(self._owner.calls.receive, process, "call", number, given, streams):
            self._was_refused_a_call = True
            refusal = RequestError("Other models can be called only for a request.", Status.UNAVAILABLE)
            process.post("answer", number, plain_response(refusal), True)

    def _respond(self, process: ModelProcess, number: int, response: PlainResponse | None, size: int) -> None:
        """A `size` of 0 marks the final response."""
        job = self._open.get(number) if size else self._open.pop(number, None)
        taken = partial(process.post, "taken", number, size)
        if job is None:
            taken()
        elif not size:
            self._on_loop(self._owner.finish, job, self._owner.outcome_of(job, response))
        else:
            self._on_loop(_emit, job, self._owner.outcome_of(job, response), taken)

    def _ended(self, process: ModelProcess, status: int) -> None:
        if not self._is_closed and self._is_ready:
            log(logging.ERROR, "Python model crashed", model=self._name, status=status)
        self._on_loop(self._owner.calls.cancel_all, process)
        self._fail_those_left_open()

    def _fail_those_left_open(self) -> None:
        for number in self._open.copy().keys() - self._executing.keys():
            if (job := self._open.pop(number, None)) is not None:
                error = RequestError(
                    f"Model {self._name!r} ended before its final response.", Status.INTERNAL
                )
                self._on_loop(self._owner.finish, job, error)

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> bool:
        if self._loop is not None and not self._is_closed:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self._loop.call_soon_threadsafe(function, *arguments)
                return True
        return False


def _emit(job: Job, outcome: InferResponse | RequestError, taken: Callable[[], None]) -> None:
    if job.request.emit is not None and not job.future.done():
        job.request.emit(outcome, taken)


def _plain_request(job: Job) -> dict[str, Any]:
    request, step = job.request, job.request.sequence
    return {
        "id": request.id,
        # Steps of an ensemble may share an array, which pickle would keep shared. The model may write to it.
        "inputs": {name: to_plain(data).view() for name, data in job.inputs.items()},
        "outputs": [output.name for output in job.outputs],
        "parameters": request.parameters or {},
        "sequence": (step.id, step.start + 2 * step.end) if step else (0, 0),
        "timeout": request.timeout_microseconds,
    }
