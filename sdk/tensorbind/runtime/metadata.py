"""What a model's author wrote about it."""

from typing import Any


class ModelMetadata(dict[str, str]):
    """The model's own keys and values, such as an alphabet or the names of classes.

    The attributes are those of onnxruntime's `get_modelmeta()`.
    """

    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int

    @property
    def custom_metadata_map(self) -> dict[str, str]:
        return dict(self)


def read_metadata(session: Any) -> ModelMetadata:
    """A copy, which the caller owns."""
    theirs = session.get_modelmeta()
    metadata = ModelMetadata(sorted(theirs.custom_metadata_map.items()))
    vars(metadata).update({name: getattr(theirs, name) for name in ModelMetadata.__annotations__})
    return metadata
