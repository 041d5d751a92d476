"""Writes a rewritten model as plain ONNX."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from tensorbind.cache import replacing
from tensorbind.errors import ArgumentError, ModelError
from tensorbind.graph.analysis.stepping import plan_state
from tensorbind.graph.outline import external_tensors, is_ort_format
from tensorbind.graph.reading import read_model
from tensorbind.runtime import optimizing
from tensorbind.runtime.diagnose.external_data import data_folder
from tensorbind.runtime.options import thread_count
from tensorbind.runtime.plain import plain_session
from tensorbind.runtime.weights import self_contained
from tensorbind.tools.overwriting import check_not_read
from tensorbind.tools.sources import Source, config_of


@dataclass(frozen=True)
class Optimization:
    written: Path
    weights: list[Path]
    """The files beside it, for a model of 2 GiB or more."""
    applied: dict[str, int]
    left_out: dict[str, str]


def optimize_model(source: Source, output: str | os.PathLike[str], *, portable: bool = True) -> Optimization:
    """Write the model with the Config's passes and outputs to `output`. Blocks.

    A `portable` model has only ONNX's own operators, and no rewrite that suits one device. Otherwise it is
    what a predictor with this Config would run, except that a cache is never appended to in place.
    """
    config, output = config_of(source), Path(output)
    check_not_read(output, source)
    if output.is_dir():
        raise ArgumentError(f"The output {output} is a folder. Name a file.")
    if config.state == "auto":
        # Its rewrites are exact only for the masks that it makes, and a file is given any.
        model = read_model(config.model)
        config = config.replace(state=model and plan_state(model).fed_back())
    device = "any" if portable else "cuda" if "CUDA" in plain_session(config).get_providers()[0] else "cpu"
    prepared = optimizing.prepare(config, device, thread_count(config) <= optimizing.FEW_THREADS)
    result = prepared.config
    plain_session(result.replace(outputs=None, device="cpu" if portable else config.device))  # It must load.
    sources: dict[Path, Path] = {}
    try:
        data = self_contained(result.model, result.external_data_dir)
    except ModelError:  # It is too large for one file.
        data = result.model if isinstance(result.model, bytes) else result.model.read_bytes()
        names = sorted({tensor.location for tensor in external_tensors(data)})
        folder = data_folder(result.model, result.external_data_dir, names) or Path()
        sources = {output.parent / name: folder / name for name in names}
    if is_ort_format(data):
        raise ArgumentError(
            "The model is in onnxruntime's own format. Give the .onnx file that it was made from."
        )
    copies = {new: old for new, old in sources.items() if not (new.exists() and new.samefile(old))}
    if taken := next((new for new in copies if os.path.lexists(new)), None):
        raise ArgumentError(
            f"The model's weights would replace {taken}. Choose an --output in another folder."
        )
    try:
        for new, old in copies.items():
            with replacing(new) as scratch:
                shutil.copyfile(old, scratch)
        with replacing(output) as scratch:
            scratch.write_bytes(data)
    except OSError as error:
        raise ArgumentError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    return Optimization(output, list(sources), prepared.passes.applied, prepared.passes.left_out)
