"""Real models with inputs of a realistic size, by name. Each is fetched or exported only when called."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer

from models import public, speech_sample, stock

SENTENCE = "The keeper climbed the stairs each evening, trimmed the wick and watched the boats come home. "
Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    title: str
    model: Path
    feed: Feed
    tolerance: float = 1e-3
    """How far two runtimes may differ, as a share of the output's largest value."""


def text_frame(height: int, width: int) -> np.ndarray:
    """A picture of lines of text, as uint8 HWC."""
    picture = Image.new("RGB", (width, height), "white")
    lines = "\n".join(SENTENCE[start : start + 40] for start in range(0, 60, 5))
    ImageDraw.Draw(picture).multiline_text((8, 6), lines, "black", ImageFont.load_default(28), spacing=20)
    return np.array(picture)


def _text(height: int, width: int) -> np.ndarray:
    """The same, as a batch of one in [-1, 1]."""
    return (text_frame(height, width).astype(np.float32) / 127.5 - 1).transpose(2, 0, 1)[None].copy()


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _tokens(tokenizer_file: Path, length: int, *query: str) -> Feed:
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.enable_truncation(length)
    tokens = tokenizer.encode(*query, SENTENCE * 20)
    rows = {
        "input_ids": tokens.ids,
        "attention_mask": tokens.attention_mask,
        "token_type_ids": tokens.type_ids,
    }
    return {name: np.array([row], np.int64) for name, row in rows.items()}


def _cross_encoder() -> Workload:
    folder = stock.cross_encoder()
    feed = _tokens(folder / "tokenizer.json", 128, "What did the keeper do each evening?")
    return Workload("Cross-encoder, 128 tokens", folder / "model.onnx", feed)


def _minilm(title: str, model: Path, tolerance: float = 1e-3) -> Workload:
    return Workload(f"{title}, 128 tokens", model, _tokens(public.minilm_tokenizer(), 128), tolerance)


def _piper() -> Workload:
    table = json.loads(public.piper_voice_settings().read_text("utf-8"))["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "_".join(f"^{speech_sample.SENTENCES[0][1]}$")]
    # With both noise scales at 0, every run gives the same sound.
    feed = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
    return Workload("Piper, one sentence", public.piper_voice(), feed)


def _distilgpt2() -> Workload:
    folder = stock.distilgpt2()
    feed = _tokens(folder / "tokenizer.json", 256) | {"position_ids": np.arange(256)[None]}
    del feed["token_type_ids"]
    empty = np.zeros((1, 12, 0, 64), np.float32)
    feed |= {f"past_key_values.{layer}.{part}": empty for layer in range(6) for part in ("key", "value")}
    return Workload("distilgpt2, a prompt of 256 tokens", folder / "model.onnx", feed)


def _classifier(title: str, folder: Path) -> Workload:
    return Workload(title, folder / "model.onnx", {"pixel_values": 2 * _noise(1, 3, 224, 224) - 1})


def _whisper() -> Workload:
    model = stock.whisper_tiny() / "encoder_model.onnx"
    return Workload("whisper-tiny's encoder", model, {"input_features": 2 * _noise(1, 80, 3000) - 1})


def _silero() -> Workload:
    recording = Path(__file__).parents[2] / "examples" / "data" / "speech.flac"
    # 512 samples of speech, after the 64 that the model wants as context.
    chunk, rate = soundfile.read(recording, frames=576, start=16_000, dtype="float32")
    feed = {"input": chunk[None], "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(rate)}
    return Workload("Silero VAD, one chunk", public.silero_vad(), feed)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "detection": lambda: Workload("PP-OCRv4 detection", public.ppocr_detector(), {"x": _text(640, 640)}),
    "recognition": lambda: Workload(
        "PP-OCRv4 recognition", public.ppocr_recognizer(), {"x": _text(48, 320).repeat(6, 0)}
    ),
    "cross-encoder": _cross_encoder,
    "piper": _piper,
    "distilgpt2": _distilgpt2,
    "resnet": lambda: _classifier("ResNet-50", stock.resnet50()),
    "yolo": lambda: Workload("YOLOv8n", stock.yolov8n() / "model.onnx", {"images": _noise(1, 3, 640, 640)}),
    "vit": lambda: _classifier("ViT-Base", stock.vit()),
    "whisper": _whisper,
    "minilm": lambda: _minilm("MiniLM", public.minilm()),
    # A last bit that differs before a quantisation is a whole step after it.
    "minilm-int8": lambda: _minilm("MiniLM in int8", public.minilm_quantized(), tolerance=0.1),
    "silero": _silero,
}
