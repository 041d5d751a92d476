"""The files of an export, as Optimum and onnxruntime-genai lay them out."""

import json
from pathlib import Path
from typing import Any

from tensorbind import ConfigError, ModelNotFoundError

_DECODERS = "decoder_model_merged.onnx", "model.onnx"
_MOST_BYTES = 1 << 20


def decoder_in(folder: Path) -> Path:
    for file in (each / name for each in (folder, folder / "onnx") for name in _DECODERS):
        if file.is_file():
            return file
    raise ModelNotFoundError(
        f"{folder} has no {' or '.join(_DECODERS)}. Export the model with its cache, for a task that ends "
        "in '-with-past', or give the decoder's own path."
    )


def encoder_beside(decoder: Path | bytes) -> Path:
    """Variants end alike, as in decoder_model_merged_fp16.onnx and encoder_model_fp16.onnx."""
    if isinstance(decoder, Path):
        file = decoder.with_name("encoder_model" + decoder.name.removeprefix("decoder_model_merged"))
        if file.is_file():
            return file
    raise ModelNotFoundError(
        "The decoder takes an encoder's output, and no encoder_model.onnx is beside it. Give encoder=..."
    )


def generation_config_of(decoder: Path | bytes) -> dict[str, Any]:
    """An older export has these settings in config.json."""
    folders = [] if isinstance(decoder, bytes) else decoder.parents[: 1 + (decoder.parent.name == "onnx")]
    names = "generation_config.json", "genai_config.json", "config.json"
    for file in (folder / name for name in names for folder in folders):
        if not file.is_file():
            continue
        try:
            if file.stat().st_size > _MOST_BYTES:
                raise ValueError("it is over 1 MiB")
            stated = json.loads(file.read_bytes())
            if file.name == "genai_config.json":
                return {**stated["search"], "eos_token_id": stated["model"]["eos_token_id"]}
            return {**stated}
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ConfigError(
                f"{file} cannot be read as settings: {error}. Mend it, or give generation_config={{...}}."
            ) from None
    return {}
