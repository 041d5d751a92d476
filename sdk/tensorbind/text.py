"""Bytes from a user's file, as text."""

import io
import json

from tensorbind.errors import ArgumentError


def decode(data: bytes, subject: str, kind: type[ArgumentError] = ArgumentError) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark, with any line ends. Otherwise raises `kind`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    else:
        if "\0" not in text:  # No text has one, and UTF-16 that was taken for UTF-8 has many.
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
    raise kind(f"{subject} is not Unicode text at line {line}. Save it as UTF-8.")
