"""The configuration as a model sees it, and as its `auto_complete_config` may complete it."""

import json
from typing import Any


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


class ModelConfig:
    """Each method raises ValueError if it contradicts config.pbtxt."""

    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if max_batch_size < (declared := self._model_config["max_batch_size"]):
            raise ValueError(
                f"config.pbtxt has max_batch_size {declared}, but the model allows {max_batch_size}."
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise ValueError("config.pbtxt has sequence_batching, but the model asks for dynamic_batching.")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if key != "decoupled":
                raise ValueError(f"A transaction policy has only 'decoupled', and no {key!r}.")
            if policy.setdefault(key, value) != value:
                raise ValueError(f"config.pbtxt has decoupled {policy[key]}, but the model says {value}.")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, set())

    def _add(self, role: str, given: dict[str, Any], extras: set[str]) -> None:
        needed = {"name", "data_type", "dims"}
        if not needed <= given.keys() <= needed | extras:
            raise ValueError(
                f"An {role} has the keys {sorted(needed | extras)}, but this has {sorted(given)}."
            )
        given = given | {"dims": list(given["dims"])}
        entries = self._model_config[role]
        declared = next((entry for entry in entries if entry["name"] == given["name"]), None)
        if declared is None:
            entries.append(given)
            return
        for key, value in given.items():
            if declared.get(key, value) not in (value, "TYPE_INVALID", []):
                raise ValueError(
                    f"config.pbtxt gives {role} {given['name']!r} the {key} {declared[key]}, "
                    f"but the model gives it {value}."
                )
        declared.update(given)
