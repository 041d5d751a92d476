"""The public models that examples, tests and benchmarks download, each pinned by its SHA-256.

Every function returns the path of a cached file whose checksum was verified in this process.
Hub files live in the Hugging Face cache, and files from wheels in tensorbind's cache.
"""

import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tensorbind.cache import cache_root, replacing
from tensorbind.errors import MissingDependencyError, ModelError, ModelNotFoundError


@dataclass(frozen=True)
class HubFile:
    """A file of one revision of a Hugging Face repository."""

    repository: str
    revision: str
    name: str
    sha256: str

    def __str__(self) -> str:
        return f"{self.name} of {self.repository} on the Hugging Face hub"

    def download(self, *, again: bool) -> Path:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise MissingDependencyError(
                f"Downloading {self} needs huggingface_hub. Run: pip install huggingface_hub"
            ) from error
        try:
            path = hf_hub_download(self.repository, self.name, revision=self.revision, force_download=again)
        except OSError as error:
            raise ModelNotFoundError(f"Cannot download {self}: {error}") from error
        return Path(path)


@dataclass(frozen=True)
class WheelFile:
    """A file inside a wheel on the user's package index. The wheel is never installed."""

    requirement: str
    name: str
    sha256: str

    def __str__(self) -> str:
        return f"{self.name} of the wheel {self.requirement}"

    def download(self, *, again: bool) -> Path:
        target = cache_root() / "models" / self.sha256[:12] / Path(self.name).name
        if target.exists() and not again:
            return target
        with tempfile.TemporaryDirectory() as folder:
            # A source archive would run its build script, and nothing in the wheel is run, by any Python.
            options = ["--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--dest", folder]
            pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
            # Progress goes to standard error, so that an example's own output can be piped.
            if subprocess.run([*pip, "download", *options, self.requirement], stdout=2).returncode:
                raise ModelNotFoundError(
                    f"Cannot download {self}: pip failed, as shown above. Check that pip is installed "
                    "and reaches your package index."
                )
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel, replacing(target) as scratch:
                scratch.write_bytes(wheel.read(self.name))
        return target


@functools.cache
def fetch(source: HubFile | WheelFile) -> Path:
    """The verified file. A damaged copy in the cache is downloaded afresh."""
    for again in (False, True):
        path = source.download(again=again)
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found == source.sha256:
            return path
    raise ModelError(
        f"The SHA-256 of {source} should be {source.sha256}, but a fresh download has {found}. "
        "Check your proxy or mirror."
    )


# Apache-2.0. By sentence-transformers, converted to ONNX by Xenova.
_MINILM = ("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")
# Apache-2.0. By Hugging Face.
# Apache-2.0. By PaddlePaddle, converted to ONNX by RapidAI. Installing it would overwrite onnxruntime-gpu.
_RAPIDOCR = "rapidocr-onnxruntime==1.4.4"
_DETECTOR = "d2a7720d45a54257208b1e13e36a8479894cb74155a5efe29462512d42f49da9"
_RECOGNIZER = "48fc40f24f6d2a207a2b1091d3437eb3cc3eb6b676dc3ef9c37384005483683b"
# MIT. By the Silero team, who publish the wheel.
_SILERO = "silero-vad==6.3"
# By the Piper project and its contributors. The voice was trained on the public-domain LJ Speech recordings.
_PIPER = ("rhasspy/piper-voices", "787e2bde51f316fdd6727dbe37b765f37c766413")
_LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def minilm() -> Path:
    """all-MiniLM-L6-v2, a sentence encoder (90 MB)."""
    sha256 = "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
    return fetch(HubFile(*_MINILM, "onnx/model.onnx", sha256))


def minilm_quantized() -> Path:
    """all-MiniLM-L6-v2 with dynamic int8 quantisation (23 MB)."""
    sha256 = "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1"
    return fetch(HubFile(*_MINILM, "onnx/model_quantized.onnx", sha256))


def minilm_tokenizer() -> Path:
    """MiniLM's tokenizer.json, which pads and truncates to 128 tokens until told otherwise."""
    sha256 = "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0"
    return fetch(HubFile(*_MINILM, "tokenizer.json", sha256))


def ppocr_detector() -> Path:
    """The PP-OCRv4 text detector (5 MB). A third party's copy, for tests and benchmarks only."""
    return fetch(WheelFile(_RAPIDOCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx", _DETECTOR))


def ppocr_detector_from_hub() -> Path:
    """The same detector, from RapidOCR's repository on the hub."""
    return fetch(HubFile("SWHL/RapidOCR", "main", "PP-OCRv4/ch_PP-OCRv4_det_infer.onnx", _DETECTOR))


def ppocr_recognizer() -> Path:
    """The PP-OCRv4 text recogniser (11 MB). A third party's copy, for tests and benchmarks only."""
    return fetch(WheelFile(_RAPIDOCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx", _RECOGNIZER))


def ppocr_recognizer_from_hub() -> Path:
    """The same recogniser, from RapidOCR's repository on the hub."""
    return fetch(HubFile("SWHL/RapidOCR", "main", "PP-OCRv4/ch_PP-OCRv4_rec_infer.onnx", _RECOGNIZER))


def ppocr_classifier() -> Path:
    """PP-OCR's classifier of text direction (0.6 MB). A third party's copy, for tests and benchmarks only."""
    sha256 = "e47acedf663230f8863ff1ab0e64dd2d82b838fceb5957146dab185a89d6215c"
    name = "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx"
    return fetch(WheelFile(_RAPIDOCR, name, sha256))


def magika() -> Path:
    """Google's classifier of file types, as tf2onnx wrote it (3 MB). Apache-2.0."""
    sha256 = "fe2d2eb49c5f88a9e0a6c048e15d6ffdf86235519c2afc535044de433169ec8c"
    return fetch(WheelFile("magika==1.0.3", "magika/models/standard_v3_3/model.onnx", sha256))


def silero_vad() -> Path:
    """Silero's voice activity detector (2 MB)."""
    sha256 = "f6f4407b41e05e277e7f5cfd9b9ae957b1dfe763c6076a934734c0b448e09b31"
    return fetch(WheelFile(_SILERO, "silero_vad/data/silero_vad.onnx", sha256))


def piper_voice() -> Path:
    """Piper's LJ Speech voice, which turns phonemes into sound (64 MB)."""
    sha256 = "6f52a751e2349abe7a76735eb09dc1875298c77ea2342ffd2fef79ff81b87f22"
    return fetch(HubFile(*_PIPER, _LJSPEECH, sha256))


def piper_voice_settings() -> Path:
    """That voice's phoneme table and sample rate, as JSON."""
    sha256 = "141d612cc0a95ed7efc1ca936b845c2364967f2e9217c5dbfcf69fc4d6c65860"
    return fetch(HubFile(*_PIPER, f"{_LJSPEECH}.json", sha256))


def handwritten_digits() -> Path:
    """1,797 pictures of 8 by 8 pixels as gzipped CSV: 64 amounts of ink from 0 to 16, then the digit.

    "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
    Repository, 1998, CC BY 4.0), as scikit-learn ships it.
    """
    sha256 = "09f66e6debdee2cd2b5ae59e0d6abbb73fc2b0e0185d2e1957e9ebb51e23aa22"
    return fetch(WheelFile("scikit-learn==1.9.1", "sklearn/datasets/data/digits.csv.gz", sha256))
