"""A file whose values depend on what the model takes, so that it is parsed only once that is known."""

import weakref
from typing import IO


class Stored:
    """It owns `file`, which can seek, and closes it when it is dropped."""

    def __init__(self, file: IO[bytes], subject: str, suffix: str) -> None:
        self._file, self.subject, self.suffix = file, subject, suffix
        weakref.finalize(self, file.close)

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file
