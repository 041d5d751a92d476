"""Stock exports: what the publishers' own tools write for public models, untouched.

Every function returns a cached folder, made on first use in an environment apart from ours. Optimum's
folders also hold the model's config.json, its tokenizer or preprocessor, and any generation_config.json.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from scripts.environment import TORCH
from tensorbind.cache import Store, cache_root, digest
from tensorbind.errors import ModelError
from tests.support.environments import peer_python

_COMMON = [TORCH, "numpy==2.4.6", "onnx==1.24.0", "onnxruntime==1.32.0", "pillow"]
# Without accelerate, Optimum cannot find tied weights, and writes them twice.
_OPTIMUM = [*_COMMON, "optimum-onnx==0.1.0", "optimum==2.1.0", "transformers==4.57.6", "accelerate"]
_GENAI = [*_COMMON, "onnxruntime-genai==0.18.0", "onnx-ir", "transformers==5.27.1"]
_ULTRALYTICS = [
    *_COMMON,
    "onnxslim==0.1.99",
    "matplotlib",
    "opencv-python-headless",
    "psutil",
    "pyyaml",
    "requests",
]
# Ultralytics asks for an OpenCV that needs libGL. It reads torchvision's version, but exports without it.
_ULTRALYTICS_ALONE = ["ultralytics==8.4.190", "torchvision==0.28.0"]

# Each model's repository on the hub, and the revision that is exported. All are Apache-2.0.
CROSS_ENCODER = ("cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a")
DISTILGPT2 = ("distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa")
SMOLLM2 = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
T5_SMALL = ("google-t5/t5-small", "df1b051c49625cf57a3d0d8d3863ed4d13564fe4")
WHISPER_TINY = ("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af")
RESNET50 = ("microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19")
VIT = ("google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3")

_EXPORT = """
import sys
from optimum.exporters.onnx import main_export

repository, revision, task, folder = sys.argv[1:]
main_export(repository, folder, task=task, revision=revision)
"""

_EXPORT_GENAI = """
import runpy, sys, tempfile
from huggingface_hub import snapshot_download

repository, revision, folder = sys.argv[1:]
wanted = ["*.json", "*.txt", "model.safetensors"]
source = snapshot_download(repository, revision=revision, allow_patterns=wanted)
with tempfile.TemporaryDirectory() as scratch:
    sys.argv[1:] = ["-i", source, "-o", folder, "-p", "fp32", "-e", "cpu", "-c", scratch]
    sys.argv += ["--extra_options", "hf_token=false"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
"""

_EXPORT_YOLO = """
import os, sys
import torch
from ultralytics import YOLO, settings

settings.update(sync=False)
os.chdir(sys.argv[1])
torch.manual_seed(0)
yolo = YOLO("yolov8n.yaml")
# Untrained, the signal fades to nothing within a few layers. Real batch statistics keep it alive.
for layer in yolo.model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.momentum = 1.0
with torch.no_grad():
    yolo.model.train()(torch.rand(2, 3, 640, 640))
os.rename(yolo.export(format="onnx", imgsz=640), "model.onnx")
"""


def cross_encoder() -> Path:
    """ms-marco-MiniLM-L6-v2, which scores a passage for a query: model.onnx."""
    return _from_optimum(*CROSS_ENCODER, "text-classification")


def distilgpt2() -> Path:
    """distilgpt2 with its cache as inputs and outputs: model.onnx."""
    return _from_optimum(*DISTILGPT2, "text-generation-with-past")


def smollm2() -> Path:
    """SmolLM2-135M-Instruct, which has grouped heads and rotary positions, with its cache: model.onnx."""
    return _from_optimum(*SMOLLM2, "text-generation-with-past")


def genai_python() -> Path:
    """An interpreter that has onnxruntime-genai."""
    return peer_python("genai", _GENAI)


def smollm2_by_genai() -> Path:
    """The same model from onnxruntime-genai's builder, in float32, with GroupQueryAttention: model.onnx."""

    def export(folder: Path) -> None:
        _run(genai_python(), _EXPORT_GENAI, *SMOLLM2, folder)

    return _cached("SmolLM2-genai", (_GENAI, _EXPORT_GENAI, SMOLLM2), export)


def t5_small() -> Path:
    """t5-small: encoder_model, decoder_model, decoder_with_past_model and decoder_model_merged.onnx."""
    return _from_optimum(*T5_SMALL, "text2text-generation-with-past")


def whisper_tiny() -> Path:
    """whisper-tiny, in the same four files as t5-small."""
    return _from_optimum(*WHISPER_TINY, "automatic-speech-recognition-with-past")


def resnet50() -> Path:
    """Microsoft's ResNet-50: model.onnx."""
    return _from_optimum(*RESNET50, "image-classification")


def vit() -> Path:
    """Google's ViT-Base for 224 by 224 pixels: model.onnx."""
    return _from_optimum(*VIT, "image-classification")


def yolov8n() -> Path:
    """YOLOv8n for 640 by 640 pixels: model.onnx. Its weights are seeded, so it detects nothing.

    The architecture and the exporter are Ultralytics' (AGPL-3.0). For tests and benchmarks only.
    """

    def export(folder: Path) -> None:
        python = peer_python("ultralytics", _ULTRALYTICS, without_dependencies=_ULTRALYTICS_ALONE)
        # Left to itself, it sends usage events, installs packages and writes to the user's settings.
        with tempfile.TemporaryDirectory() as own:
            _run(python, _EXPORT_YOLO, folder, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=own)

    return _cached("yolov8n", (_ULTRALYTICS, _ULTRALYTICS_ALONE, _EXPORT_YOLO), export)


def ask_transformers(code: str, *arguments: str | Path) -> Any:
    """Run `code` beside the transformers that made the exports, and parse the last line it prints as JSON."""
    return json.loads(_run(peer_python("optimum", _OPTIMUM), code, *arguments).splitlines()[-1])


def _from_optimum(repository: str, revision: str, task: str) -> Path:
    def export(folder: Path) -> None:
        _run(peer_python("optimum", _OPTIMUM), _EXPORT, repository, revision, task, folder)

    return _cached(repository.partition("/")[2], (_OPTIMUM, _EXPORT, revision, task), export)


def _cached(name: str, recipe: object, export: Callable[[Path], None]) -> Path:
    store = Store(cache_root() / "stock")
    folder = store.folder / f"{name}-{digest(repr(recipe).encode())[:12]}"
    store.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with store.writing(folder.name) as scratch:
                scratch.mkdir()
                export(scratch)
    return folder


def _run(python: Path, code: str, *arguments: str | Path, **variables: str) -> str:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    # -I keeps our own PYTHONPATH and working folder out of the other environment.
    command = [python, "-I", "-c", code, *arguments]
    done = subprocess.run(command, env=os.environ | quiet | variables, capture_output=True, text=True)
    if done.returncode:
        raise ModelError(f"{python} failed with status {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout
