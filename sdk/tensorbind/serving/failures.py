"""What a client is told when a request fails."""

import asyncio
import enum
import logging
import secrets
from typing import Any

from tensorbind.errors import (
    ArgumentError,
    ClosedError,
    QueueFullError,
    RunError,
    RunTimeoutError,
    TensorbindError,
)
from tensorbind.serving.logs import log


class Status(enum.Enum):
    """A kind of failure, as an HTTP status and the name of a gRPC code."""

    INVALID = 400, "INVALID_ARGUMENT"
    DUPLICATE = 400, "ALREADY_EXISTS"
    UNAUTHENTICATED = 401, "UNAUTHENTICATED"
    FORBIDDEN = 403, "PERMISSION_DENIED"
    NOT_FOUND = 404, "NOT_FOUND"
    WRONG_METHOD = 405, "UNIMPLEMENTED"
    TOO_SLOW = 408, "DEADLINE_EXCEEDED"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED"
    UNKNOWN_ENCODING = 415, "INVALID_ARGUMENT"
    LONG_HEADERS = 431, "RESOURCE_EXHAUSTED"
    ABANDONED = 499, "CANCELLED"
    INTERNAL = 500, "INTERNAL"
    UNSUPPORTED = 501, "UNIMPLEMENTED"
    UNAVAILABLE = 503, "UNAVAILABLE"
    TIMED_OUT = 504, "DEADLINE_EXCEEDED"

    def __init__(self, http: int, grpc: str) -> None:
        self.http = http
        self.grpc = grpc


class RequestError(TensorbindError, ValueError):
    """A request was refused or failed. The message is fit to send to the client."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        # A lone surrogate from a client's JSON could not be encoded for the reply.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = status


def for_client(error: BaseException) -> RequestError:
    """What the client may know of `error`. The rest goes to the log, under a reference that both share."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ArgumentError):
        return RequestError(str(error))
    if isinstance(error, QueueFullError | ClosedError):
        return RequestError("The model cannot take the request now. Try again.", Status.UNAVAILABLE)
    if isinstance(error, RunTimeoutError):
        return RequestError("The run passed the model's time limit. Send less at once.", Status.TIMED_OUT)
    if isinstance(error, MemoryError):
        where = logged("out of memory", error, logging.ERROR)
        return RequestError(f"The server ran out of memory. {where}", Status.UNAVAILABLE)
    if isinstance(error, RunError):
        where = logged("run failed", error)
        return RequestError(f"The model could not run on these inputs. Check their values and sizes. {where}")
    return RequestError(
        f"The server failed. {logged('internal error', error, logging.ERROR)}", Status.INTERNAL
    )


def logged(event: str, error: BaseException, level: int = logging.WARNING) -> str:
    """Log what a client may not see, and return the sentence that leads an operator to it."""
    reference = secrets.token_hex(4)
    log(level, event, error=error if level >= logging.ERROR else None, reference=reference, cause=str(error))
    return f"The server's log has the cause under reference {reference}."


def drop(future: "asyncio.Future[Any]") -> None:
    """Cancel a future whose outcome is no longer wanted."""
    if not future.cancel() and not future.cancelled():
        future.exception()  # Or asyncio would log a failure that nobody looked at.
