"""A model's two files, in memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """A Paddle program and its parameters, in memory. The origins are what messages call them.

    `parameters` is None if their file is absent, which suits a program that has none.
    """

    program: bytes
    parameters: bytes | None
    origin: str
    parameters_origin: str
    may_reach_disk: bool = True
    """False for a model that was given in memory, since it may have been decrypted."""
    paths: tuple[str, ...] = ()
    """Its files, if it has any, as a command would name them."""
