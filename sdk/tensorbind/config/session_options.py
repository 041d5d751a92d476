"""`Config(session_options=...)`: onnxruntime's own attributes and entries, as plain values."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from tensorbind.config.base import brief
from tensorbind.config.fields import Integer, Name, one_or_many
from tensorbind.errors import suggestion

SessionOptions: TypeAlias = dict[str, bool | int | str | tuple[str, ...]]

DISABLED_OPTIMIZERS = "disabled_optimizers"
ENUMS = {"execution_mode": "ExecutionMode", "execution_order": "ExecutionOrder"}
"""For the attributes whose values are the names of members, onnxruntime's enum."""


def _member_name(value: object) -> object:
    name = getattr(value, "name", value)
    return name.strip().upper() if isinstance(name, str) else name


def _mode_name(value: object) -> object:
    name = _member_name(value)
    return f"ORT_{name.removeprefix('ORT_')}" if isinstance(name, str) else name


def _entry_text(value: object) -> object:
    """onnxruntime reads a switch only as "1" or "0", and YAML gives every value as text."""
    if not isinstance(value, str | int | float):
        return value
    return {"true": "1", "false": "0"}.get(str(value).lower(), str(value))


_TYPES: dict[str, Any] = {
    DISABLED_OPTIMIZERS: Annotated[tuple[Name, ...], BeforeValidator(one_or_many)],
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "enable_mem_reuse": bool,
    "execution_mode": Annotated[Literal["ORT_SEQUENTIAL", "ORT_PARALLEL"], BeforeValidator(_mode_name)],
    "execution_order": Annotated[
        Literal["DEFAULT", "PRIORITY_BASED", "MEMORY_EFFICIENT"], BeforeValidator(_member_name)
    ],
    "inter_op_num_threads": Annotated[Integer, Field(ge=0, le=1024)],
    "log_verbosity_level": Annotated[Integer, Field(ge=0, lt=2**31)],
    "logid": str,
    "use_deterministic_compute": bool,
}
# The limits are onnxruntime's.
_ENTRY: Any = Annotated[str, Field(max_length=8192), BeforeValidator(_entry_text)]
_LONGEST_KEY = 1024
_COVERED = {
    "enable_profiling": "profile",
    "graph_optimization_level": "optimization",
    "intra_op_num_threads": "threads",
    "log_severity_level": "log_level",
    "optimized_model_filepath": "optimized_cache",
    "profile_file_prefix": "profile",
    "providers": "providers",
    "register_custom_ops_library": "custom_ops",
    "use_per_session_threads": "threads",
    "session.disable_cpu_ep_fallback": "cuda.cpu_nodes",
    "session.force_spinning_stop": "spinning",
    "session.intra_op.allow_spinning": "spinning",
    "session.model_external_initializers_file_folder_path": "external_data_dir",
    "session.optimized_model_external_initializers_file_name": "optimized_cache",
    "session.record_ep_graph_assignment_info": "cuda.cpu_nodes",
    "session.save_model_format": "optimized_cache",
    "session.use_ort_model_bytes_directly": "private_weights",
}


def is_entry(name: str) -> bool:
    """Whether it is a key for `add_session_config_entry`."""
    return "." in name


def checked(given: object) -> SessionOptions:
    """Raises ValueError, which names the option."""
    if not isinstance(given, Mapping):
        raise ValueError(f"should be a dict, as in {{'enable_mem_reuse': False}}, but it is {brief(given)}.")
    options: SessionOptions = {}
    for name, value in _flat(given, ""):
        if name in _COVERED:
            raise ValueError(f"{name!r} is covered by the setting {_COVERED[name]!r}. Use that instead.")
        if name not in _TYPES and not (is_entry(name) and len(name) <= _LONGEST_KEY):
            raise ValueError(
                f"{brief(name)} is neither an attribute of SessionOptions nor an entry, such as "
                f"'session.disable_prepacking'. {suggestion(name, _TYPES)}"
            )
        if name in options:
            raise ValueError(f"{name!r} is given twice. Keep one.")
        try:
            options[name] = TypeAdapter(_TYPES.get(name, _ENTRY)).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "should")
            raise ValueError(f"{name!r} cannot be {brief(value)}: {problem.rstrip('.')}.") from None
    return options


def _flat(given: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """TOML reads the bare key `session.disable_prepacking` as a table inside a table."""
    for key, value in given.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and name not in _TYPES and len(name) < _LONGEST_KEY:
            yield from _flat(value, f"{name}.")
        else:
            yield name, value
