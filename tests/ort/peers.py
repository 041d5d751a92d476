"""Libraries that are built on onnxruntime, in an environment of their own."""

from importlib.metadata import version

from tests.support.environments import peer_python

LIBRARIES = (
    "chromadb==1.5.9",
    "fastembed==0.10.0",
    "faster-whisper==1.2.1",
    "flashrank==0.2.10",
    "piper-tts==1.8.0",
    "rapidocr==3.10.0",
    "rapidocr_onnxruntime==1.4.4",
)


def clients_python():
    """An interpreter with the libraries, the onnxruntime that they require, and what tensorbind imports."""
    ours = ("onnx", "pydantic", "ml_dtypes", f"onnxruntime=={version('onnxruntime-gpu')}")
    return peer_python("session-clients", (*LIBRARIES, *ours))
