"""The model that onnxruntime gets: with the inputs and outputs that were asked for, and after the passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from tensorbind.config import Config
from tensorbind.errors import ConfigError, TensorbindError
from tensorbind.graph import catalogue
from tensorbind.graph.outline import is_ort_format, may_have
from tensorbind.graph.state_plan import StatePlan
from tensorbind.place import Place
from tensorbind.runtime.context_limit import stated_limit
from tensorbind.runtime.diagnose.external_data import locations_for_bytes
from tensorbind.runtime.diagnose.source import skeleton
from tensorbind.runtime.engine import CPU_PROVIDER, CUDA_PROVIDER
from tensorbind.runtime.environment import version
from tensorbind.runtime.model_cache import MODEL, ModelCache, may_be_cached

T = TypeVar("T")

FEW_THREADS = 2
_logger = logging.getLogger("tensorbind")


@dataclass(frozen=True)
class AppliedPasses:
    """What was done to a model at load. The names of passes may change between releases."""

    applied: dict[str, int] = field(default_factory=dict)
    """For each pass, the places that it changed."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a pass left a place that it matched. Under "all", why no pass was tried."""
    unpads: bool = False
    """Whether padded batches run without their padding."""
    unpad_obstacle: str | None = None
    """Why a model with a mask keeps its padding."""


@dataclass(frozen=True)
class Prepared:
    config: Config
    """What to load."""
    passes: AppliedPasses
    output_shapes: dict[str, list[Any]] = field(default_factory=dict)
    """What onnxruntime would have said of the outputs without the passes."""
    discard: Callable[[], None] | None = None
    state_plan: StatePlan | None = None


def load(config: Config, place: Place, threads: int, open_model: Callable[[Config], T]) -> tuple[T, Prepared]:
    """What `open_model` gives for the rewritten model, or if that fails for the model without passes."""
    prepared = prepare(config, place.kind, threads <= FEW_THREADS)
    if not prepared.passes.applied:
        return open_model(prepared.config), prepared
    try:
        return open_model(prepared.config), prepared
    except TensorbindError as error:
        left_out = dict.fromkeys(prepared.passes.applied, f"the rewritten model does not load: {error}")
    plain = prepare(config.replace(passes=False), place.kind, False)
    loaded = open_model(plain.config)
    _logger.warning("The model runs without passes, because %s", next(iter(left_out.values())))
    if prepared.discard:
        prepared.discard()
    return loaded, replace(plain, passes=AppliedPasses({}, left_out))


def prepare(config: Config, device: str, few_threads: bool) -> Prepared:
    """Blocks while a model is rewritten, unless it is cached. It raises only for what the Config asks."""
    names, obstacle = chosen_passes(config, device)
    is_edited = bool(config.inputs or config.outputs or config.state == "auto")
    if not names and not is_edited:
        return Prepared(config, AppliedPasses({}, {"all": obstacle} if obstacle else {}))
    try:
        prepared = _rewritten(config, names, device, few_threads)
    except Exception as error:
        if is_edited and (not names or isinstance(error, ConfigError)):
            raise
        prepared, obstacle = (
            prepare(config.replace(passes=False), device, False),
            f"rewriting failed: {error}",
        )
    return replace(prepared, passes=AppliedPasses({}, {"all": obstacle})) if obstacle else prepared


def chosen_passes(config: Config, device: str) -> tuple[list[str], str | None]:
    """The passes that are worth a try, or why none is allowed."""
    if not config.passes:
        return [], "passes is off"
    if config.passes == "auto" and config.optimization != "all":
        return [], f"optimization is {config.optimization!r}"
    if config.passes == "auto" and _has_other_provider(config, device):
        return [], "another provider than the CPU's and CUDA's runs the model"
    if is_ort_format(data := skeleton(config.model)):
        return [], "the model is in onnxruntime's own format"
    names = list(catalogue.PASSES if config.passes == "auto" else config.passes)
    added = ("Gather", "ReduceMean") if set((config.outputs or {}).values()) - {"all"} else ()
    if config.state != "auto" or not _may_append(config, device):
        names = [name for name in names if name != catalogue.IN_PLACE]
    return catalogue.worth_trying(names, lambda each: each in added or may_have(data, each), device), None


def _rewritten(config: Config, names: list[str], device: str, few_threads: bool) -> Prepared:
    few_threads = few_threads and "loop_over_images" in names
    folder, locations = locations_for_bytes(config.model, config.external_data_dir)

    def prepared(model: Path | bytes | None, record: dict[str, Any], discard: Any = None) -> Prepared:
        changed = (
            config
            if model is None
            else config.model_copy(update={"model": model, "external_data_dir": folder, "inputs": {}})
        )
        passes, plan = AppliedPasses(record["applied"], record["left_out"]), record.get("state")
        return Prepared(changed, passes, record["shapes"], discard, plan and _fitted(plan, config, device))

    cache = ModelCache(config) if may_be_cached(config) else None
    if cache:
        selection = (
            config.inputs,
            config.state == "auto",
            config.outputs and (config.outputs, config.state, config.ragged),
        )
        key = cache.key(catalogue.VERSION, version(), names, device, few_threads, selection, locations)
        if (record := cache.record(key)) is not None:
            return prepared(
                cache.path(key) if record["is_changed"] else None, record, lambda: cache.remove(key)
            )

    from tensorbind.runtime.rewriting import rewrite  # It imports onnx, which a warm load does without.

    pieces, record = rewrite(config, names, device, few_threads, locations)

    def write(entry: Path) -> dict[str, Any]:
        if pieces:
            with (entry / MODEL).open("wb") as file:
                file.writelines(pieces)
        return record | {"is_changed": bool(pieces)}

    if cache and cache.add(key, write) and pieces:
        return prepared(cache.path(key), record, lambda: cache.remove(key))
    return prepared(b"".join(pieces) or None, record)


def _has_other_provider(config: Config, device: str) -> bool:
    others = {provider.name for provider in config.providers} - {CPU_PROVIDER, CUDA_PROVIDER}
    return bool(others) or (device == "cuda" and config.cuda.tensorrt)


def _may_append(config: Config, device: str) -> bool:
    """Casts around a cache, or another provider, would copy it."""
    return not (device == "cuda" and config.cuda.float16) and not _has_other_provider(config, device)


def _fitted(record: dict[str, Any], config: Config, device: str) -> StatePlan:
    """A plan, with what does not follow from the model's own files."""
    plan = StatePlan.from_record(record)
    if plan.limit is None and any(piece.kind == "grows" for piece in plan.pieces):
        plan.limit = stated_limit(config.model)
    plan.in_place &= _may_append(config, device)
    return plan
