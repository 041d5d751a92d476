"""What a model raises, and what it puts in a response."""

from .text import as_text


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        if code not in range(self.CANCELLED + 1):
            raise TritonModelException(f"{code!r} is no error code. Use one such as TritonError.INVALID_ARG.")
        self._message, self._code = as_text(message), int(code)

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


def unsupported(name: str) -> str:
    return f"{name} is not supported by tensorbind's Python back end. Its manual lists what is."
