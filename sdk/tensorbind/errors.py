"""Every error that tensorbind raises. Each is also the built-in that a caller would catch."""

import difflib
import queue
from collections.abc import Iterable


class TensorbindError(Exception):
    """The base of all tensorbind errors."""


class ArgumentError(TensorbindError, ValueError):
    """An argument has a value that the call cannot use."""


class ConfigError(ArgumentError):
    """A Config, or the file it came from, is invalid or does not fit the model."""


class ShapeError(ArgumentError):
    """A rank, dimension, stride or size is wrong."""


class DataTypeError(ArgumentError, TypeError):
    """An element type is unknown, or cannot be converted without harming values."""


class LoDError(ArgumentError):
    """Sequence offsets are malformed or do not cover the rows."""


class IndexingError(ArgumentError, IndexError):
    """An axis, index or slice lies outside the tensor."""


class SharingError(ArgumentError, BufferError):
    """Memory cannot be aliased, exported or written as asked."""


class UnknownNameError(TensorbindError, KeyError):
    """No tensor has that name."""

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return Exception.__str__(self)


class ModelError(TensorbindError, ValueError):
    """A model cannot be loaded."""


class ModelNotFoundError(ModelError, FileNotFoundError):
    """A model, or a file that it refers to, does not exist."""


class UsageError(TensorbindError, RuntimeError):
    """The call is not allowed on this object at this moment."""


class NotReadyError(UsageError):
    """An input has no data yet, or an output has no result."""


class ClosedError(UsageError):
    """The object was closed, or belongs to the process that this one was forked from."""


class ConcurrentUseError(UsageError):
    """Two threads used one predictor at once."""


class QueueFullError(TensorbindError, queue.Full):
    """A bounded queue has no room for the request."""


class RunError(TensorbindError, RuntimeError):
    """The model failed while running."""


class RunCancelledError(RunError):
    """The run was cancelled."""


class RunTimeoutError(RunCancelledError, TimeoutError):
    """The run passed its time limit."""


class DeviceError(TensorbindError, RuntimeError):
    """A GPU, its driver or its libraries are missing or reported a fault."""


class GraphCaptureError(DeviceError):
    """The model cannot run as a CUDA graph."""


class OutOfMemoryError(TensorbindError, MemoryError):
    """Host, pinned or device memory ran out."""


class DeviceOutOfMemoryError(OutOfMemoryError, DeviceError):
    """Device or pinned memory ran out."""


class MissingDependencyError(TensorbindError, ImportError):
    """An optional package is needed and not installed."""


def about_sequence(kind: type[TensorbindError], index: int, problem: str) -> TensorbindError:
    """An error that reads "Sequence `index``problem`". A caller that numbers them otherwise can reword it."""
    error = kind(f"Sequence {index}{problem}")
    vars(error)["sequence"] = int(index), problem
    return error


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of an unknown-name message: the closest of `known`, then the first twenty of them."""
    names = list(known)
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    by_folded = {candidate.casefold(): candidate for candidate in names}
    close = difflib.get_close_matches(str(name)[:200].casefold(), by_folded, n=1, cutoff=0.5)
    guess = f"Did you mean {by_folded[close[0]]!r}? " if close else ""
    return f"{guess}The names are: {listed or 'none'}."
