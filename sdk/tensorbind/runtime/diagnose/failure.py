"""Turns onnxruntime's text about a failed load into an error that names the cause and the cure."""

import re
from pathlib import Path

from tensorbind.errors import ModelError
from tensorbind.graph.outline import is_ort_format
from tensorbind.runtime.diagnose.external_data import external_data_problem
from tensorbind.runtime.diagnose.formats import sniff
from tensorbind.runtime.diagnose.source import contents, title

_MESSAGE_LIMIT = 2000
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LINE = re.compile(r"(?<!\S)\S+\.(?:cc|h|cpp|cu):\d+ ")

_CAUSES = (
    (
        r"Opset (\d+) is under development.*domain (\S+) is till opset (\d+)",
        "uses opset {0} of {1}, and this onnxruntime stops at opset {2}. "
        "Export it with opset {2} or lower, or upgrade onnxruntime.",
    ),
    (
        r"Unsupported model IR version: (\d+), max supported IR version: (\d+)",
        "has IR version {0}, and this onnxruntime stops at IR version {1}. "
        "Save it with model.ir_version = {1}, or upgrade onnxruntime.",
    ),
    (
        r"Fatal error: (\S*):(\S+)\(-?\d+\) is not a registered function/op",
        "uses the operator {1!r} of the domain {0!r}, which onnxruntime does not have. "
        "Give the library that implements it in Config(custom_ops=...).",
    ),
    (
        r"No Op registered for (\S+) with domain_version of (\d+)",
        "uses the operator {0!r}, which onnxruntime does not have in opset {1}. Export the model with "
        "a later opset, or give the library that implements it in Config(custom_ops=...).",
    ),
    (
        r"No opset import for domain '([^']*)'",
        "has an operator of the domain {0!r} and no opset for that domain. Add one to its opset_import.",
    ),
    (
        r"Could not find an implementation for (\S+)\((\d+)\) node with name '([^']*)'",
        "needs a kernel for {0!r} (version {1}, node {2!r}) that the chosen providers lack. Export the "
        "model with a commoner element type, such as float32, and opset 7 or later, or use another device.",
    ),
    (
        r"(?i)protobuf parsing failed",
        "is damaged: its graph cannot be parsed. Download or export it again.",
    ),
)


def explain_load_failure(model: Path | bytes, message: str, external_data_dir: Path | None) -> ModelError:
    """The error to raise for a load that onnxruntime refused with `message`. It may read the model."""
    try:
        return _explain(model, message[: 5 * _MESSAGE_LIMIT], external_data_dir)
    except ModelError as error:
        return error


def _explain(model: Path | bytes, message: str, external_data_dir: Path | None) -> ModelError:
    with contents(model) as data:
        finding, ort_format = sniff(data), is_ort_format(data)
    if finding:
        return ModelError(f"{title(model)} {finding}")
    if "ORT model verification failed" in message or "Invalid ORT format model" in message:
        finding = (
            "is a truncated or damaged ORT-format model. Download or convert it again."
            if ort_format
            else "is an ONNX model, but its suffix makes onnxruntime read it as ORT format. Name it .onnx."
        )
        return ModelError(f"{title(model)} {finding}")
    for pattern, template in _CAUSES:
        if match := re.search(pattern, message, re.DOTALL):
            return ModelError(f"{title(model)} {template.format(*match.groups())}")
    if problem := external_data_problem(model, external_data_dir):
        return problem
    if re.search(r"(?i)invalid model|INVALID_GRAPH|ShapeInferenceError|Type Error", message):
        return ModelError(
            f"{title(model)} has an invalid graph. Export it again; onnx.checker.check_model(path, "
            f"full_check=True) lists its faults. onnxruntime says: {_tidy(message)}"
        )
    return ModelError(f"{title(model)} could not be loaded. onnxruntime says: {_tidy(message)}")


def _tidy(message: str) -> str:
    """One line of printable text, without status codes and the places in onnxruntime's source."""
    text = " ".join(_SOURCE_LINE.sub("", _STATUS.sub("", message)).split())[:_MESSAGE_LIMIT]
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
