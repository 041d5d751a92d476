"""Logs as one JSON object per line."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

_logger = logging.getLogger("tensorbind.serving")


def log(level: int, event: str, *, error: BaseException | None = None, **fields: object) -> None:
    """Log `event`. Handlers find the fields in the record's `fields` attribute."""
    if _logger.isEnabledFor(level):
        _logger.log(level, "%s %r", event, fields, exc_info=error, extra={"event": event, "fields": fields})


class JsonFormatter(logging.Formatter):
    """Escapes everything outside printable ASCII, so a client's text cannot forge a line."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", None) or record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


@contextmanager
def only_errors_from_uvicorn() -> Iterator[None]:
    """For this thread alone, because uvicorn's loggers also serve any application that hosts the server."""
    logger, thread = logging.getLogger("uvicorn.error"), threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or threading.get_ident() != thread

    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def log_to_stderr(level: str) -> None:
    """Send the server's records, and the warnings of the libraries under it, to stderr as JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    _logger.setLevel(level.upper())
