"""The parsers that `scripts/fuzz` exercises. Each must read its input or raise a TensorbindError."""

import contextlib
import functools
import io
import json
import struct
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorbind.errors import TensorbindError

FINDINGS = Path(__file__).with_name("findings")
# What mutation by bytes is slow to come upon.
WORDS = [
    *b"null true false NaN -Infinity 1e999 -0 -1 0.5 [] {} [[ ]] 2147483648 9223372036854775808".split(),
    *rb'"" \u0000 \ud800 &a *a <<: !!binary !!set !!timestamp 2026-01-01 ~ ~nobody inf nan 0x10'.split(),
    *b"BOOL BYTES INT8 UINT64 FP16 BF16 FP64 shared_memory_region shared_memory_byte_size".split(),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\r\n", b"\xff" * 8, b"\xff" * 7 + b"\x7f", b"\xff" * 9 + b"\x01"),
]


@dataclass
class Target:
    parse: Callable[[bytes], object]
    seeds: Callable[[], Iterable[bytes]]

    def check(self, data):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", DeprecationWarning)  # Users never see these.
            try:
                self.parse(data)
            except TensorbindError as error:
                # A message must be fit to send and to log, whatever it quotes.
                assert 0 < len(str(error).encode()) < 20_000  # noqa: PT017


@contextlib.contextmanager
def saved(data, suffix):
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


@functools.cache
def limits():
    from tensorbind.serving import Limits

    return Limits(max_request_bytes=1 << 20)


def check_inputs(request):
    for tensor in request.inputs:
        assert not isinstance(tensor.data, np.ndarray) or tensor.data.shape == tuple(tensor.shape)


def http_body(data):
    """A NUL byte parts the JSON from the binary tensors. A body that looks compressed is inflated first."""
    from tensorbind.serving.protocol import compression, http_codec

    if data.startswith(b"\x78"):
        data = compression.decompress(data, "deflate", limits().max_request_bytes)
    head, parted, binary = data.partition(b"\0")
    check_inputs(http_codec.decode_request(head + binary, len(head) if parted else None, limits()))


def http_seeds():
    def body(datatype, shape, **more):
        tensor = {"name": "x", "datatype": datatype, "shape": shape, **more}
        outputs = [{"name": "y", "parameters": {"binary_data": True, "classification": 2}}]
        parameters = {"sequence_id": 7, "sequence_start": True, "priority": 1, "timeout": 5}
        return json.dumps(
            {"id": "a", "inputs": [tensor], "outputs": outputs, "parameters": parameters}
        ).encode()

    yield body("FP32", [2, 2], data=[[1, 2.5], [float("nan"), float("-inf")]])
    yield body("INT64", [3], data=[1, -2, 3])
    yield body("BOOL", [], data=[True])
    yield body("BYTES", [2], data=["a", "é"])
    yield body("FP16", [2], parameters={"binary_data_size": 4}) + b"\0abcd"
    yield body("BYTES", [1], parameters={"binary_data_size": 6}) + b"\0" + struct.pack("<I", 2) + b"hi"
    yield body("FP32", [1], parameters={"shared_memory_region": "r", "shared_memory_byte_size": 4})
    yield zlib.compress(body("UINT8", [0, 1], data=[]))


def grpc_message(data):
    from tensorbind.serving.protocol import grpc_codec

    decoder = grpc_codec.Decoder(limits())
    for _ in range(2):  # The second time, it knows the message.
        check_inputs(decoder.decode(data)[2])


def grpc_seeds():
    from tensorbind.serving.protocol.descriptors import message_class

    def message(datatype, contents=None, raw=()):
        tensor = {"name": "x", "datatype": datatype, "shape": [2, 1], "contents": contents}
        return message_class("ModelInferRequest")(
            model_name="m",
            inputs=[tensor],
            outputs=[{"name": "y", "parameters": {"classification": {"int64_param": 2}}}],
            parameters={"sequence_id": {"string_param": "s"}, "sequence_start": {"bool_param": True}},
            raw_input_contents=raw,
        ).SerializeToString()

    yield message("FP32", raw=[bytes(8)])
    yield message("BYTES", raw=[struct.pack("<IcI", 1, b"a", 0)])
    yield message("INT8", {"int_contents": [1, -2]})
    yield message("BYTES", {"bytes_contents": [b"a", b"b"]})


def following_block(data):
    """The checksum is also tried mended, since no mutation would get past it."""
    from tensorbind.tensor import Tensor

    block = bytearray(data)
    if len(block) >= 36:
        rank, stored_rank, labels, name = struct.unpack_from("<BBHH", block, 14)
        end = 36 + 8 * (rank + stored_rank) + labels + name
        block[end : end + 4] = struct.pack("<I", zlib.crc32(block[:end]))
    for candidate in (block, data):
        tensor = Tensor.from_following(candidate)
        assert tensor.nbytes() <= len(candidate)
        assert repr(tensor)
        tensor.copy_to_cpu()


def following_seeds():
    from tensorbind.tensor import Tensor

    for shape, dtype, more in (
        ([2, 3], "float32", {}),
        ([], "int4", {}),
        ([1, 2, 0, 2], "uint8", {"labels": "NCHW", "name": "é"}),
    ):
        block = bytearray(256)
        Tensor.create_following(shape, dtype, buffer=block, **more)
        yield bytes(block)


def model_file(data):
    from tensorbind.runtime.diagnose import check_model_source, explain_load_failure, external_files

    check_model_source(data)
    assert str(explain_load_failure(data, "", FINDINGS)).encode()
    external_files(data)


def model_seeds():
    import onnx

    graph = "m (float[n] x) => (float[n] y) <float[1] w = {1}> { y = Add(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}')
    yield model.SerializeToString()
    weights = model.graph.initializer[0]
    weights.data_location = weights.EXTERNAL
    for key, value in {"location": "w.bin", "offset": "0", "length": "4"}.items():
        weights.external_data.add(key=key, value=value)
    yield model.SerializeToString()
    yield from (
        b"version https://git-lfs.github.com/spec/v1\n",
        b"<!DOCTYPE html>",
        b"PK\x03\x04",
        b'{"a": 1}',
    )


def pbtxt(data):
    from tensorbind.serving.repository import model_config

    parse = model_config.parse_json if data.startswith(b"{") else model_config.parse_pbtxt
    list(model_config.settings_without_effect(parse(data), model_config.BACKEND))


def pbtxt_seeds():
    yield b"""name: "m" backend: "onnxruntime" max_batch_size: 8  # A comment.
        input [{ name: "x" data_type: TYPE_FP32 dims: [-1, 4] reshape { shape: [] } }]
        instance_group [{ count: 2 kind: KIND_CPU }] dynamic_batching { preferred_batch_size: [4] }
        version_policy { latest { num_versions: 2 } } parameters { key: "a" value { string_value: "1" } }"""
    yield b'{"max_batch_size": 8, "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [4]}]}'


def config_file(data):
    """The first byte picks the format."""
    from tensorbind.config import Config

    with saved(data[1:], (".toml", ".json", ".yaml")[sum(data[:1]) % 3]) as path:
        Config.from_file(path)


def config_seeds():
    import yaml

    settings = {
        "model": "model.onnx",
        "threads": 2,
        "timeout": 1.5,
        "providers": [{"name": "XnnpackExecutionProvider", "options": {"a": "1"}}],
        "ragged": {"inputs": ["ids"], "mask": "mask", "fill": {"types": 0}},
        "state": {"present.*": {"input": "past.*", "shape": [1, 0], "grows": 1}},
    }
    yield b'\0model = "m.onnx"\ndevice = "cuda:1"\noptimized_cache = true\n[state]\nout = "in"  # Why.\n'
    yield b"\1" + json.dumps(settings).encode()
    yield b"\2" + yaml.safe_dump(settings).encode()


ARRAY_SUFFIXES = (".npy", ".npz", ".json", ".csv", ".pb")


def array_file(data):
    """The first byte picks the format."""
    from tensorbind.tools.files import read_arrays
    from tensorbind.tools.files.tables import Table

    with saved(data[1:], ARRAY_SUFFIXES[sum(data[:1]) % len(ARRAY_SUFFIXES)]) as path:
        if isinstance(table := read_arrays(path).get(None), Table):
            with contextlib.suppress(TensorbindError):
                table.strings(has_columns=len(data) % 2 == 0)
            table.numbers(None, "Input 'x'")


def array_seeds():
    import onnx

    array, npy, npz = np.arange(4, dtype="f4").reshape(2, 2), io.BytesIO(), io.BytesIO()
    np.save(npy, array)
    np.savez_compressed(npz, x=array)
    proto = onnx.numpy_helper.from_array(array, "x").SerializeToString()
    files = (npy.getvalue(), npz.getvalue(), b'{"x": [[1, 2.5]]}', b"a,b\r\n1,2.5\r\n3,4\r\n", proto)
    return [bytes([number]) + file for number, file in enumerate(files)]


PARAMETERS_FOLLOW = b"<parameters>"


def paddle_files(data):
    from tensorbind.paddle.conversion import files
    from tensorbind.paddle.program import parameters, parsing

    text, _, weights = data.partition(PARAMETERS_FOLLOW)
    source = files.in_memory(text, weights)
    parameters.read_parameters(parsing.parse(text, source.origin), source)


def paddle_seeds():
    for path in sorted((FINDINGS.parents[1] / "paddle" / "fixtures").glob("*/dense.*")):
        if path.suffix in (".json", ".pdmodel"):
            yield path.read_bytes() + PARAMETERS_FOLLOW + path.with_suffix(".pdiparams").read_bytes()


TARGETS = {
    "http": Target(http_body, http_seeds),
    "grpc": Target(grpc_message, grpc_seeds),
    "following": Target(following_block, following_seeds),
    "model": Target(model_file, model_seeds),
    "pbtxt": Target(pbtxt, pbtxt_seeds),
    "config": Target(config_file, config_seeds),
    "arrays": Target(array_file, array_seeds),
    "paddle": Target(paddle_files, paddle_seeds),
}
