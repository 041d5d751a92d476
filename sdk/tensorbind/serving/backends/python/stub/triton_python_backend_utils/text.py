"""Names and messages, as Triton takes them."""


def as_text(value: object) -> str:
    """A plain str, which the server can unpickle. A name that was read from a tensor is bytes."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str.__str__(value) if isinstance(value, str) else str(value)
