"""Serve a whole pipeline from examples/repositories, and call it with Triton's client.

ranking     a query and passages in, the passages in order out
reading     a picture in, its text out
completion  a prompt in, its continuation streamed out
"""

import argparse
import io
import queue
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from tritonclient import grpc
from tritonclient.utils import InferenceServerException

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For `python examples/...`.

from examples import command, text_detection
from models import public, stock
from tensorbind import serving

REPOSITORIES = Path(__file__).with_name("repositories")
QUERY_AND_PASSAGES = [
    "When does the first ferry leave?",
    "Bicycles travel free on all our boats.",
    "The earliest sailing from the harbour departs at seven in the morning.",
    "Sourdough needs a long, cool rise.",
]


def lay_out(name: str, folder: Path, files: Mapping[str, Path]) -> Path:
    """Copy a repository to a folder that does not exist yet, and add the files that are too large for git."""
    shutil.copytree(REPOSITORIES / name, folder)
    for place, file in files.items():
        shutil.copyfile(file, folder / place)
    return folder


def ranking(folder: Path, export: Path | None = None) -> Path:
    export = export or stock.cross_encoder()
    files = {
        "cross_encoder/model.onnx": export / "model.onnx",
        "tokenize/1/tokenizer.json": export / "tokenizer.json",
    }
    return lay_out("ranking", folder, files)


def reading(folder: Path, detector: Path | None = None, recognizer: Path | None = None) -> Path:
    recognizer = recognizer or public.ppocr_recognizer_from_hub()
    files = {
        "detector/model.onnx": detector or public.ppocr_detector_from_hub(),
        "recognizer/model.onnx": recognizer,
    }
    lay_out("reading", folder, files)
    notes = {entry.key: entry.value for entry in onnx.load(recognizer).metadata_props}
    if "character" not in notes:
        sys.exit(f"error: {recognizer} does not list its characters. Give RapidOCR's export of PP-OCRv4.")
    (folder / "read_lines/1/characters.txt").write_text(notes["character"], "utf-8")
    return folder


def completion(folder: Path, export: Path | None = None) -> Path:
    export = export or stock.distilgpt2()
    files = {
        f"decoder/{file.name}": file for file in (export / "model.onnx", *export.glob("model.onnx?data"))
    }
    files |= {f"complete/1/{name}": export / name for name in ("tokenizer.json", "config.json")}
    return lay_out("completion", folder, files)


def strings(name: str, values: Sequence[str | bytes]) -> grpc.InferInput:
    return grpc.InferInput(name, [len(values)], "BYTES").set_data_from_numpy(np.array(values, object))


def rank(client: grpc.InferenceServerClient, query: str, passages: Sequence[str]) -> list[tuple[float, str]]:
    result = client.infer("search", [strings("query", [query]), strings("passages", passages)])
    pairs = zip(result.as_numpy("scores").tolist(), result.as_numpy("ranked"), strict=True)
    return [(score, passage.decode()) for score, passage in pairs]


def read(client: grpc.InferenceServerClient, file: bytes) -> list[str]:
    return [line.decode() for line in client.infer("read", [strings("file", [file])]).as_numpy("lines")]


def complete(client: grpc.InferenceServerClient, prompt: str, max_tokens: int = 40) -> Iterator[str]:
    """The pieces of the continuation, as they arrive. A client has one stream at a time."""
    most = grpc.InferInput("max_tokens", [1], "INT32").set_data_from_numpy(np.int32([max_tokens]))
    arrivals = queue.SimpleQueue()
    client.start_stream(lambda result, error: arrivals.put(error or result))
    try:
        client.async_stream_infer(
            "complete", [strings("prompt", [prompt]), most], enable_empty_final_response=True
        )
        while not isinstance(result := arrivals.get(), Exception):
            if result.get_response().parameters["triton_final_response"].bool_param:
                return
            yield result.as_numpy("text").item().decode()
        raise result
    finally:
        client.stop_stream(cancel_requests=True)


def sample_file() -> bytes:
    text_detection.sample_picture().save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def show(client: grpc.InferenceServerClient, pipeline: str, given: list[str]) -> None:
    if pipeline == "ranking":
        query, *passages = given or QUERY_AND_PASSAGES
        for score, passage in rank(client, query, passages):
            print(f"{score:6.2f}  {passage}")
    elif pipeline == "completion":
        print(prompt := " ".join(given) or "The old lighthouse keeper", end="")
        for piece in complete(client, prompt):
            print(piece, end="", flush=True)
        print()
    else:
        for file in [Path(name).read_bytes() for name in given] or [sample_file()]:
            print(*read(client, file), sep="\n")


def main(arguments: list[str] | None = None) -> None:
    builders = {"ranking": ranking, "reading": reading, "completion": completion}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pipeline", nargs="?", default="ranking", choices=builders)
    parser.add_argument(
        "given", nargs="*", help="the query and passages, the pictures or the prompt; else samples"
    )
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="only write the repository there")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:N or auto")
    parser.add_argument(
        "--model",
        type=Path,
        nargs="+",
        default=[],
        help="your own copy: the folder of an Optimum export, or PP-OCR's detector and recogniser",
    )
    options = parser.parse_args(arguments)
    if len(options.model) > (most := 2 if options.pipeline == "reading" else 1):
        parser.error(f"{options.pipeline} takes at most {most} after --model")
    build = builders[options.pipeline]
    if options.write:
        print("tensorbind serve --allow-python-models", build(options.write, *options.model))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = build(Path(scratch, "models"), *options.model)
        settings = {"http_port": 0, "grpc_port": 0, "device": options.device, "allow_python_models": True}
        with (
            serving.start_server(folder, **settings) as server,
            grpc.InferenceServerClient(server.grpc_address()) as client,
        ):
            try:
                show(client, options.pipeline, options.given)
            except InferenceServerException as error:
                sys.exit(f"error: {error.message()}")


if __name__ == "__main__":
    command.run(main)
