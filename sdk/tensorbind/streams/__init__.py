"""Many independent streams on one model with state, stepped together."""

from tensorbind.streams.streams import Stream, Streams

__all__ = ["Stream", "Streams"]
