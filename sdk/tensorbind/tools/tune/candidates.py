"""The changes that tune tries, each on top of the best Config so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from tensorbind.config import Config
from tensorbind.errors import ModelError
from tensorbind.graph.outline import is_ort_format
from tensorbind.graph.reading import parse_model
from tensorbind.place import Place
from tensorbind.runtime.cores import usable_cores
from tensorbind.runtime.quantize import quantize_products
from tensorbind.runtime.weights import self_contained

_LEAST_WEIGHTS_TO_QUANTIZE = 1 << 14


class NotApplicableError(Exception):
    """The change has nothing to act on in this model."""


@dataclass(frozen=True)
class Candidate:
    name: str
    apply: Callable[[Config], Config]
    lossy: bool = False
    """Whether it lowers the precision, so that a few inputs cannot vouch for all."""


def candidates(config: Config, place: Place, folder: Path, *, pooled: bool) -> list[Candidate]:
    """What is worth trying for `config`, in order. New model files go to `folder`."""
    levels = ("all",) if place.is_cuda else ("all", "extended")
    found = [_setting(optimization=level) for level in levels if level != config.optimization]
    # A pass is no gain on every machine, so the model as it is gets its turn too.
    # Turning passes on comes after the level, since they act only at "all".
    found = [_setting(passes=False), *found] if config.passes else [*found, _setting(passes="auto")]
    if place.is_cuda:
        found += [] if config.cuda_graphs else [_setting(cuda_graphs="auto")]
        found += [_cuda_setting(nhwc=not config.cuda.nhwc), _cuda_setting(conv_search="exhaustive")]
        found += [_setting(pool_size=size) for size in (1, 2, 4) if pooled]
        return [*found, _cuda_setting(lossy=True, float16=True)]

    cores = usable_cores()
    if pooled:
        found += [_setting(pool_size=size, threads=cores // size) for size in _counts(cores)]
    else:
        found += [_setting(threads=count) for count in _counts(cores)]
    found += [_setting(spinning=choice) for choice in (True, False) if cores > 1 and config.spinning is None]
    return [*found, Candidate("int8 weights", partial(_quantized, target=folder / "int8.onnx"), lossy=True)]


def _counts(cores: int) -> list[int]:
    """All cores, half of them (one for each physical core), and the powers of two."""
    return sorted({cores, max(1, cores // 2), *(1 << power for power in range(cores.bit_length()))})


def _setting(**changes: Any) -> Candidate:
    name = ", ".join(f"{setting}={value}" for setting, value in changes.items())
    return Candidate(name, lambda config: config.replace(**changes))


def _cuda_setting(*, lossy: bool = False, **changes: Any) -> Candidate:
    name = ", ".join(f"cuda.{setting}={value}" for setting, value in changes.items())
    return Candidate(name, lambda config: config.replace(cuda=config.cuda.replace(**changes)), lossy)


def _quantized(config: Config, target: Path) -> Config:
    model = _load(config)
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    if sum(sizes.get(node.input[1], 0) for node in products) < _LEAST_WEIGHTS_TO_QUANTIZE:
        raise NotApplicableError("no large matrix products")
    quantize_products(model, target)
    return config.replace(model=target, external_data_dir=None)


def _load(config: Config) -> onnx.ModelProto:
    try:
        data = self_contained(config.model, config.external_data_dir)
    except ModelError as error:
        raise NotApplicableError(str(error)) from None
    if is_ort_format(data):
        raise NotApplicableError("a model in onnxruntime's own format cannot be changed")
    return parse_model(data)
