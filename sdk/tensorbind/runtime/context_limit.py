"""A decoder's longest context, where the graph does not show it, as with rotary positions."""

import json
from contextlib import suppress
from pathlib import Path

_MOST_BYTES = 1 << 20


def stated_limit(model: Path | bytes) -> int | None:
    """From the config.json that Hugging Face's tools write beside a model, or beside its `onnx` folder."""
    if isinstance(model, bytes):
        return None
    for folder in model.parents[: 2 if model.parent.name == "onnx" else 1]:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if (file := folder / "config.json").is_file() and file.stat().st_size <= _MOST_BYTES:
                settings = json.loads(file.read_bytes())
                limit = settings["max_position_embeddings"]
                rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
                # Scaled positions reach further than this number.
                return limit if type(limit) is int and limit > 0 and "factor" not in rope else None
    return None
