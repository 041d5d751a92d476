"""Config: a model and how to run it."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tensorbind.config import paddle_names
from tensorbind.config.base import Settings, brief
from tensorbind.config.fields import AbsolutePath, Integer, Name, Number, absolute_path, folded, one_or_many
from tensorbind.config.input_format import InputFormat
from tensorbind.config.providers import CudaOptions, Provider
from tensorbind.config.ragged import Ragged
from tensorbind.config.session_options import SessionOptions, checked
from tensorbind.config.state import State
from tensorbind.errors import ArgumentError, ConfigError, suggestion
from tensorbind.graph.catalogue import PASSES as PASS_NAMES
from tensorbind.place import Place

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"
Reduction: TypeAlias = Annotated[Literal["all", "first", "last", "mean", "max"], BeforeValidator(folded)]

CONFIG_SUFFIXES = (".toml", ".json", ".yaml", ".yml")
MAX_THREADS = 1024
MAX_POOL_SIZE = 1024
MAX_TIMEOUT = 1e9
_PAIRS: TypeAdapter[dict[str, State] | None] = TypeAdapter(
    dict[Name, State] | None, config={"defer_build": True}
)


class Config(Settings):
    """A model and how to run it. It is frozen, reusable and picklable, and touches no file until used.

    `model` is a path, the bytes of an ONNX file, or an `onnx.ModelProto`. Bytes are shared; a mutable
    buffer or a ModelProto is copied. Relative paths are made absolute at once.
    """

    model: Path | bytes
    """The ONNX file, or its bytes."""
    device: str = "cpu"
    """"cpu", "cuda", "cuda:N", or "auto" for CUDA where it works."""
    threads: Annotated[Integer, Field(ge=1, le=MAX_THREADS)] | None = None
    """Threads that work on one run. None follows the affinity mask and the cgroup quota."""
    pool_size: Annotated[Integer, Field(ge=1, le=MAX_POOL_SIZE)] | None = None
    """The default size of a PredictorPool, each of whose members gets `threads`."""
    spinning: bool | None = None
    """Whether idle threads spin. None spins during a run and stops after it."""
    optimization: Annotated[Literal["none", "basic", "extended", "all"], BeforeValidator(folded)] = "all"
    """How far onnxruntime rewrites the graph at load."""
    passes: Literal["auto", False] | tuple[Name, ...] = "auto"
    """tensorbind's own rewrites of the graph: those that suit, none, or the ones named."""
    inputs: dict[Name, InputFormat] = Field(default_factory=dict)
    """What the caller gives for an input, where that differs from what the model takes."""
    outputs: dict[Name, Reduction] | None = None
    """The outputs or inner values to compute, each whole or reduced along its length. None is all outputs."""
    unpad: bool | Literal["auto"] = "auto"
    """Drop a masked batch's padding: "auto" if no output changes, True also if that zeroes padding."""
    optimized_cache: bool | Path = False
    """Keep the optimised model for the next load: in this folder, or with True in the user's cache."""
    providers: tuple[Provider, ...] = ()
    """Other execution providers, in order of preference."""
    session_options: SessionOptions = Field(default_factory=dict)
    """Attributes and entries of onnxruntime's SessionOptions that no setting covers, by name."""
    custom_ops: Annotated[tuple[AbsolutePath, ...], BeforeValidator(one_or_many)] = ()
    """Shared libraries of custom operators."""
    profile: AbsolutePath | None = None
    """Write onnxruntime's profile to a file whose name starts with this."""
    timeout: Annotated[Number, Field(gt=0, le=MAX_TIMEOUT, allow_inf_nan=False)] | None = None
    """The most seconds that one run may take."""
    external_data_dir: AbsolutePath | None = None
    """The folder of the external weights of a model in bytes, or of a file that has none beside it."""
    private_weights: bool = True
    """Copy external weights at load. False maps their files, which must then never be written to."""
    log_level: Annotated[Literal["verbose", "info", "warning", "error", "fatal"], BeforeValidator(folded)] = (
        "fatal"
    )
    """The least severe of onnxruntime's messages that reach stderr."""
    output_lod: dict[Name, Name] = Field(default_factory=dict)
    """For an output, the input whose LoD it carries."""
    cuda_graphs: bool | Literal["auto"] = False
    """Replay runs as CUDA graphs. "auto" does so where the model and the device allow."""
    cuda: CudaOptions = Field(default_factory=CudaOptions)
    """Settings for CUDA devices."""
    ragged: Ragged | None = None
    """Feed packed sequences to a padded model."""
    state: SerializeAsAny[dict[Name, State] | Literal["auto"] | None] = None
    """For an output's name or `*` pattern, the input that it becomes in the next run. "auto" finds them."""

    def __init__(self, model: "ModelSource | None" = None, *more: object, **settings: Any) -> None:
        if more:
            raise ConfigError(
                "Config takes one ONNX model and then settings by name, as in "
                f"Config('model.onnx', device='cuda'), but {1 + len(more)} arguments have no name. "
                + paddle_names.CURE
            )
        if model is None:
            raise ConfigError(f"Config needs a model, as in Config('model.onnx'). {paddle_names.CURE}")
        super().__init__(model=model, **settings)

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML, JSON or YAML file. Relative paths in it start from the file's folder."""
        from tensorbind.config import files

        return files.load(cls, path)

    def to_file(self, path: str | os.PathLike[str]) -> None:
        """Write the settings that differ from their defaults, in the format that the suffix names.

        Paths inside the file's folder are written as relative ones, so the folder can be moved.
        """
        from tensorbind.config import files

        if isinstance(self.model, bytes):
            raise ConfigError(
                "A Config whose model is in bytes cannot be written to a file. "
                "Save the model, then write config.replace(model=its_path)."
            )
        files.save(self, path)

    @field_validator("model", mode="wrap")
    @classmethod
    def _model_source(cls, value: object, _: object, info: ValidationInfo) -> Path | bytes:
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, str) and value.startswith(("http://", "https://")):
            raise ValueError(f"{brief(value)} is a URL. Download the model and give its path.")
        if isinstance(value, str | os.PathLike):
            return absolute_path(value, info)
        # Whoever holds a ModelProto has imported onnx.
        if isinstance(value, getattr(sys.modules.get("onnx"), "ModelProto", ())):
            return _serialized(value)
        raise ValueError(f"should be a path, bytes or an onnx.ModelProto, but it is {brief(value)}.")

    @field_validator("device", mode="before")
    @classmethod
    def _device_name(cls, value: object) -> str:
        name = str(value) if isinstance(value, Place) else folded(value)
        if name == "auto":
            return "auto"
        try:
            if isinstance(name, str) and (place := Place(name)) != "pinned":
                return str(place)
        except ArgumentError:
            pass
        raise ValueError(f"should be 'cpu', 'cuda', 'cuda:N' or 'auto', but it is {brief(value)}.")

    @field_validator("optimized_cache", mode="wrap")
    @classmethod
    def _switch_or_folder(cls, value: object, _: object, info: ValidationInfo) -> bool | Path:
        if (switch := _switch(value)) is not None:
            return switch
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f"should be true, false or a folder, but it is {brief(value)}.")
        return absolute_path(value, info)

    @field_validator("passes", mode="wrap")
    @classmethod
    def _pass_names(cls, value: object, _: object) -> str | bool | tuple[str, ...]:
        if (switch := _switch(value)) is not None or folded(value) == "auto":
            return switch is not False and "auto"
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"should be 'auto', false or the names of passes, but it is {brief(value)}.")
        for name in names:
            if name not in PASS_NAMES:
                raise ValueError(f"names no pass {brief(name)}. {suggestion(name, PASS_NAMES)}")
        return tuple(names)

    @field_validator("state", mode="wrap")
    @classmethod
    def _auto_or_pairs(cls, value: object, _: object) -> dict[str, State] | str | None:
        if isinstance(value, str) and folded(value) != "auto":
            raise ValueError(f"should be 'auto' or pairs of {{output: input}}, but it is {brief(value)}.")
        return "auto" if isinstance(value, str) else _PAIRS.validate_python(value)

    @field_validator("session_options", mode="wrap")
    @classmethod
    def _known_options(cls, value: object, _: object) -> SessionOptions:
        return checked(value)

    @field_validator("outputs", mode="before")
    @classmethod
    def _names_or_reductions(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        if names is not None and isinstance(names, list | tuple | Mapping) and not names:
            raise ValueError("names no output. Name at least one, or leave it out for all.")
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return dict.fromkeys(names, "all")
        return names

    @field_validator("cuda_graphs", "unpad", mode="before")
    @classmethod
    def _switch_or_auto(cls, value: object) -> bool | str:
        if (switch := _switch(value)) is not None:
            return switch
        if not isinstance(value, str) or folded(value) != "auto":
            raise ValueError(f"should be true, false or 'auto', but it is {brief(value)}.")
        return "auto"

    @field_validator("providers", mode="before")
    @classmethod
    def _provider_list(cls, value: object) -> object:
        match value:
            case Provider() | Mapping():
                return (value,)
            case [str(), Mapping() as options] if "name" not in options:
                return (value,)
        return one_or_many(value)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.cuda_graphs is True and self.device == "cpu":
            raise ValueError(
                "cuda_graphs=True needs a CUDA device, but device is 'cpu'. "
                "Set device='cuda', or cuda_graphs='auto' to use graphs only where they work."
            )
        if self.unpad is True and (self.ragged or self.state):
            other = "ragged" if self.ragged else "state"
            raise ValueError(f"unpad=True regroups a padded batch, which {other} rules out. Remove either.")
        for name, given in self.inputs.items():
            if self.cuda.float16 and given.dtype in ("uint16", "int32", "uint32", "int64", "uint64"):
                raise ValueError(
                    f"cuda.float16 would overflow on the {given.dtype} values of {brief(name)} before they "
                    "are scaled. Turn it off, or export the model in float16."
                )
        names = [provider.name for provider in self.providers]
        if len(set(names)) < len(names):
            raise ValueError(f"providers names one provider twice: {brief(names)}. Keep one of them.")
        return self

    @classmethod
    def _hint_for(cls, unknown: object) -> str:
        if unknown in CudaOptions.model_fields:
            return f"It belongs under cuda, as in cuda={{{unknown!r}: ...}}."
        return suggestion(unknown, cls.model_fields)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if paddle_names.is_builder_method(name):
                raise paddle_names.BuilderMethodError(
                    f"Config has no {name}: its settings are arguments, as in "
                    f"Config('model.onnx', device='cuda', threads=4). {paddle_names.CURE}"
                )
            return super().__getattr__(name)


def _switch(value: object) -> bool | None:
    """The value as pydantic reads any other boolean setting, or None if it is no boolean."""
    if isinstance(value, bool):
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        return None


def _serialized(proto: Any) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError):
        raise ValueError(
            "the ModelProto is over protobuf's limit of 2 GiB. "
            "Write it with onnx.save(model, path, save_as_external_data=True) and give the path."
        ) from None
