"""Libraries that are built on onnxruntime, in an environment of their own."""

import json
import os
from importlib.metadata import version

from models import public, stock
from tests.paddle.peers import ROOT, run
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


def lay_out_models(folder):
    """Put public models where the libraries look for their own, so that none downloads anything."""
    reranker = stock.cross_encoder()
    # The two MiniLMs have one vocabulary.
    shared = {path.name: path for path in reranker.iterdir() if path.suffix in (".json", ".txt")}
    embedder = shared | {"model.onnx": public.minilm(), "tokenizer.json": public.minilm_tokenizer()}
    names = "onnx/model.onnx", "flashrank-TinyBERT-L-2-v2.onnx"
    voice = {"voice.onnx": public.piper_voice(), "voice.onnx.json": public.piper_voice_settings()}
    for place, files in {
        "onnx": embedder,
        "ms-marco-TinyBERT-L-2-v2": shared | dict.fromkeys(names, reranker / "model.onnx"),
        "piper": voice,
    }.items():
        for name, source in files.items():
            (link := folder / place / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)


def run_clients(*arguments):
    """Run the clients' Python, offline and with no telemetry. Gives the last line it prints, as JSON."""
    quiet = {"ANONYMIZED_TELEMETRY": "False", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    paths = os.pathsep.join([str(ROOT / "sdk"), str(ROOT)])
    return json.loads(run(clients_python(), *arguments, PYTHONPATH=paths, **quiet).splitlines()[-1])
