"""A stand-in for onnxruntime's InferenceSession, which applies the passes and drops padding."""

from typing import TYPE_CHECKING, Any

from tensorbind.ort.session import InferenceSession, install
from tensorbind.runtime.environment import ort as _ort

__all__ = ["InferenceSession", "install"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """The other public names are onnxruntime's, so that `import tensorbind.ort as ort` is enough."""
        if name.startswith("_") and name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_ort(), name)
