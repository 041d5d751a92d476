"""Errors that are also the built-in that Paddle raises in their place, so a program's handlers still work."""

from tensorbind.errors import (
    ConfigError,
    ModelError,
    ModelNotFoundError,
    RunError,
    SharingError,
    TensorbindError,
    UnknownNameError,
)

__all__ = ["MismatchError", "UnsupportedError"]


class UnsupportedError(ConfigError, NotImplementedError):
    """The program asks for something of Paddle's that tensorbind cannot give."""


class WrongArgumentError(ConfigError, TypeError):
    """An argument is not of the kind that the call takes."""


class ConversionError(ModelError, RuntimeError):
    """A Paddle model is damaged, or cannot be converted to ONNX."""


class MismatchError(ConversionError):
    """The converted model does not give Paddle's results. `operator` is the first at which they part."""

    operator: str | None = None


class MissingModelError(ModelNotFoundError, RuntimeError):
    """A model file or folder does not exist."""


class UnknownHandleError(UnknownNameError, RuntimeError):
    """The model has no input or output of that name."""


class ReadOnlyError(SharingError, RuntimeError):
    """An output cannot be written."""


class OperatorError(RunError, ValueError):
    """An operator refused its operands."""


class AbsentNameError(TensorbindError, AttributeError):
    """The stand-in for Paddle does not have that name."""
