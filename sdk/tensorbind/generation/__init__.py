"""Token ids in, token ids out, for decoders and encoder-decoders. It uses tensorbind's public API alone."""

from tensorbind.generation.generator import Conversation, Generator

__all__ = ["Conversation", "Generator"]
