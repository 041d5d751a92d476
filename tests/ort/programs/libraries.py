"""Unmodified libraries at work. Each function loads one, and gives a function that returns its results.

`python -m tests.ort.programs.libraries FOLDER` prints the results on onnxruntime, and then under `install()`.
"""

import json
import logging
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

STORY = (
    "The keeper climbed the stairs each evening trimmed the wick and watched the boats come home while "
    "his daughter wrote down the wind the tide and the name of every ship that passed the northern rocks"
)
QUERY = "What did the keeper do?"


def texts(count):
    """Their lengths in tokens are log-normal, with a median of 20."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(20), 0.7, count).round(), 3, 256).astype(int)
    words = [word for word in STORY.split() if word != "wick"]  # Each of the others is one token.
    return [" ".join(random.choice(words, length - 2)) for length in lengths]


def page(lines):
    picture, words = Image.new("RGB", (900, 40 + 50 * lines), "white"), STORY.split()
    text = "\n".join(" ".join(words[start : start + 5 + start % 4]) for start in range(lines))
    ImageDraw.Draw(picture).multiline_text((30, 20), text, "black", ImageFont.load_default(28), spacing=22)
    return np.array(picture)


def chromadb(folder, count=8):
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = folder
    embed, documents = ONNXMiniLM_L6_V2(), texts(count)
    return lambda: {"numbers": np.array(embed(documents))}


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    if all(model["model"] != name for model in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, "model.onnx")
    model = TextEmbedding(name, cache_dir=str(folder / "cache"), specific_model_path=str(folder / "onnx"))
    return lambda: {"numbers": np.array(list(model.embed(texts(8))))}


def fastembed_reranker(folder):
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    where = {
        "cache_dir": str(folder / "cache"),
        "specific_model_path": str(folder / "ms-marco-TinyBERT-L-2-v2"),
    }
    model = TextCrossEncoder("Xenova/ms-marco-MiniLM-L-6-v2", **where)
    return lambda: {"numbers": np.array(list(model.rerank(QUERY, texts(8))))}


def flashrank(folder):
    from flashrank import Ranker, RerankRequest

    ranker = Ranker(cache_dir=str(folder), log_level="WARNING")

    def work():
        ranked = ranker.rerank(RerankRequest(QUERY, [{"text": text} for text in texts(8)]))
        return {"exact": [each["text"] for each in ranked], "numbers": [each["score"] for each in ranked]}

    return work


def rapidocr(folder, lines=3):
    import rapidocr

    models = Path(rapidocr.__file__).with_name("models")
    paths = {f"{part}.model_path": str(*models.glob(f"*_{part.lower()}_*")) for part in ("Det", "Cls", "Rec")}
    engine, picture = rapidocr.RapidOCR(params=paths | {"Global.log_level": "error"}), page(lines)

    def work():
        found = engine(picture)
        return {"exact": [found.txts, found.boxes], "numbers": found.scores}

    return work


def rapidocr_onnxruntime(folder, lines=3):
    from rapidocr_onnxruntime import RapidOCR

    engine, picture = RapidOCR(), page(lines)

    def work():
        boxes, words, scores = zip(*engine(picture)[0], strict=True)
        return {"exact": [words, boxes], "numbers": scores}

    return work


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    voice, calm = (
        PiperVoice.load(folder / "piper" / "voice.onnx"),
        SynthesisConfig(noise_scale=0, noise_w_scale=0),
    )
    return lambda: {"numbers": next(iter(voice.synthesize("Good evening.", calm))).audio_float_array}


def faster_whisper(folder):
    from faster_whisper import decode_audio, vad

    vad.get_vad_model.cache_clear()
    sound = decode_audio(str(Path(__file__).parents[3] / "examples" / "data" / "speech.flac"))
    return lambda: {
        "exact": vad.get_speech_timestamps(sound, min_silence_duration_ms=300),
        "numbers": vad.get_vad_model()(sound[: 100 * 512]),
    }


LIBRARIES = (
    *(chromadb, fastembed, fastembed_reranker, flashrank),
    *(rapidocr, rapidocr_onnxruntime, piper, faster_whisper),
)


def main(folder):
    # By `install`, every library has imported onnxruntime in its own way.
    found = {load.__name__: {"expected": load(folder)()} for load in LIBRARIES}
    import tensorbind.ort

    lines, logger = [], logging.getLogger("tensorbind.ort")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    for way, unpad, libraries in (("default", None, LIBRARIES), ("unpad", True, (chromadb, fastembed))):
        tensorbind.ort.install(unpad=unpad)
        for load in libraries:
            found[load.__name__][way] = load(folder)() | {"log": lines.copy()}
            lines.clear()
    print(json.dumps(found, default=lambda value: value.tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
