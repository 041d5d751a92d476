"""Tells from its bytes what a file is, when it is no whole ONNX model. Touches no file."""

import re
from contextlib import suppress

from tensorbind.errors import ArgumentError
from tensorbind.graph.outline import Contents, is_ort_format, varint
from tensorbind.text import decode

PROTOBUF_LIMIT = 2**31 - 1
PADDLE_CURE = "Load it with tensorbind.paddle, or make an ONNX file of it with `tensorbind convert`."

_HEAD = 4096
_FIELDS_WALKED = 100_000
# ModelProto's field numbers: 1 is the IR version, 7 the graph and 8 an opset.
_MODEL_FIELDS = frozenset({1, 2, 3, 4, 5, 6, 7, 8, 14, 20, 25, 26})
_AGAIN = "Download or export it again."
_UNPACK = "Unpack it and load the .onnx file."
_TORCH = "Export the model with torch.onnx.export."
_TENSORFLOW = "Convert it with tf2onnx."
_EXPORT = "Export the model to ONNX from the framework that made it."

_BINARY = (
    (rb"PK\x03\x04.{26}[^\0]{0,255}data\.pkl", f"is a PyTorch checkpoint (a zip archive). {_TORCH}"),
    (rb"PK\x03\x04.{26}metadata\.json.*keras_version", f"is a Keras model (a zip archive). {_TENSORFLOW}"),
    (rb"PK(\x03\x04|\x05\x06)", f"is a zip archive. {_UNPACK}"),
    (rb"\x1f\x8b\x08", f"is a gzip archive. {_UNPACK}"),
    (rb"BZh[1-9]", f"is a bzip2 archive. {_UNPACK}"),
    (rb"\xfd7zXZ\0", f"is an xz archive. {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"is a Zstandard archive. {_UNPACK}"),
    (rb"7z\xbc\xaf\x27\x1c", f"is a 7-Zip archive. {_UNPACK}"),
    (rb"Rar!\x1a\x07", f"is a RAR archive. {_UNPACK}"),
    (rb"[^\x08].{256}ustar", f"is a tar archive. {_UNPACK}"),
    # A program's first block has index 0 and parent -1; a weights file opens with three zero counters.
    (rb"\n[\x80-\xff]{0,4}[\0-\x7f]\x08\0\x10\xff{9}\x01", f"is a Paddle model. {PADDLE_CURE}"),
    (rb"\0{16}[\x02-\x7f]\0{3}\x08", f"is the weights file of a Paddle model. {PADDLE_CURE}"),
    (rb"\x80\x02\x8a\nl\xfc\x9cF", f"is a PyTorch checkpoint. {_TORCH}"),
    (rb"\x80[\x02-\x05]", f"is a Python pickle, such as a PyTorch or Paddle checkpoint. {_EXPORT}"),
    (rb'.{4}\0{4}\{\s*"', f"is a safetensors file, which has weights but no graph. {_EXPORT}"),
    (rb"GGUF", f"is a GGUF model, for llama.cpp. {_EXPORT}"),
    (rb".{4}TFL3", f"is a TensorFlow Lite model. {_TENSORFLOW}"),
    (rb"\x08\x01\x12[\x80-\xff]{0,4}[\0-\x7f]\n.*\x22\x05serve", f"is a TensorFlow model. {_TENSORFLOW}"),
    (rb"\n.{1,400}\x12\x0bPlaceholder", f"is a TensorFlow graph. {_TENSORFLOW}"),
    (rb"\x89HDF\r\n", f"is an HDF5 file, such as a Keras model. {_TENSORFLOW}"),
    (rb"ftrt|ptrt", "is a TensorRT engine. Load the ONNX model that it was built from."),
    (rb"\x93NUMPY", "is a NumPy array. Give the path of the .onnx file."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "is a picture. Give the path of the .onnx file."),
    (rb"\x7fELF", "is a program or a shared library. Operator libraries go in Config(custom_ops=...)."),
    (rb"\0{64}", f"starts with nothing but zero bytes, as an unfinished download does. {_AGAIN}"),
)
_TEXT = (
    (r"version https://(git-lfs|hawser)", "is a Git LFS pointer, not the model. Run `git lfs pull`."),
    (r"(/annex/objects/|\S*\.git/annex/)", "is a git-annex pointer, not the model. Run `git annex get`."),
    (
        r"<(?i:!doctype\s+html|html|head|body)|<[!?].*<(?i:html)",
        "is an HTML page, saved in place of the model. Download the raw file "
        "(on Hugging Face, from /resolve/ and not /blob/), signed in if need be.",
    ),
    (r"<.*<net\s", f"is an OpenVINO model. {_EXPORT}"),
    (r"<\?xml", f"is an XML document, such as a server's error reply. {_AGAIN}"),
    (r'\{.*"base_code"', f"is a Paddle model. {PADDLE_CURE}"),
    (
        r'\{\s*"ir_?[vV]ersion"|<?\s*ir_version\s*:',
        "is an ONNX model in text form. Write it in binary with onnx.save(onnx.load(path), 'model.onnx').",
    ),
    (
        r"""(.*[\n{,])?[ \t]{0,40}["']?model["']?\s*[:=]\s*+[^{]""",
        "is text that looks like settings. Read those with Config.from_file(path).",
    ),
    (r"[{\[]", "is JSON text, not a model. Give the path of the .onnx file."),
)


def sniff(data: Contents) -> str | None:
    """What is wrong with `data` and the cure, worded to follow "The model ...".

    None means that it has the outline of an ONNX or ORT model. Any bytes may be given; the time does not
    grow with their number.
    """
    if not len(data):
        return f"is empty (0 bytes). {_AGAIN}"
    head = data[:_HEAD]
    if is_ort_format(head):
        return None
    fields, end = _outline(data)
    if end == len(data) and 7 in fields:
        return _whole_model_problem(fields, len(data))
    for signature, finding in _BINARY:
        if re.match(signature, head, re.DOTALL):
            return finding
    if (text := _as_text(head)) is not None:
        found = (finding for signature, finding in _TEXT if re.match(signature, text, re.DOTALL))
        return next(found, f"is text, not a model: it starts {text[:60]!r}. Give the path of the .onnx file.")
    if head[0] == 0x08 and fields <= _MODEL_FIELDS:
        if end > len(data) or (end == len(data) and 7 not in fields):
            least = max(end, len(data) + 1)
            return f"is truncated: it has {len(data):,} bytes and needs at least {least:,}. {_AGAIN}"
        if 7 in fields:
            return f"is damaged: it starts as an ONNX model, but byte {end:,} makes no sense. {_AGAIN}"
    return (
        f"is not an ONNX model: it starts with the bytes {head[:8].hex(' ')}. "
        "Give the path of the .onnx file, not of its weights."
    )


def _whole_model_problem(fields: set[int], size: int) -> str | None:
    if size > PROTOBUF_LIMIT:
        return (
            f"has {size:,} bytes, over protobuf's limit of 2 GiB. "
            "Export it with its weights as external data."
        )
    if 8 not in fields:
        return f"is truncated after its graph, or was built without an opset. {_AGAIN}"
    return None


def _outline(data: Contents) -> tuple[set[int], int]:
    """The top-level protobuf fields, and where they end: past the data if the last one is cut."""
    fields: set[int] = set()
    position = 0
    for _ in range(_FIELDS_WALKED):
        if position >= len(data):
            break
        key, after_key = varint(data, position)
        if after_key > len(data):
            return fields, after_key
        number, wire_type = divmod(key, 8)
        if number == 0 or wire_type != (0 if number in (1, 5) else 2):
            break
        value, position = varint(data, after_key)
        position += value if wire_type == 2 else 0
        fields.add(number)
    return fields, position


def _as_text(head: bytes) -> str | None:
    for cut in range(4):  # The head may end in the middle of a character.
        with suppress(ArgumentError):
            text = decode(head[: len(head) - cut], "")
            return None if not text or re.search(r"[\x01-\x08\x0e-\x1f]", text) else text.strip()
    return None
