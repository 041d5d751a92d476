"""How many members a pool has, where they run and with how many threads."""

import operator
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tensorbind.config import Config
from tensorbind.config.base import brief
from tensorbind.config.config import MAX_POOL_SIZE, MAX_THREADS
from tensorbind.errors import ArgumentError
from tensorbind.place import Place, PlaceLike
from tensorbind.predictor import Predictor, create_predictor
from tensorbind.runtime import cores, engine
from tensorbind.runtime.model_version import from_one_version


@dataclass(frozen=True)
class PoolPlan:
    configs: list[Config]
    """What each member is loaded with."""
    threads: int
    """Each member's share of the threads."""
    share_weights: bool

    def load(self) -> list[Predictor]:
        """One predictor for each member. If one fails, the others are closed."""
        return from_one_version(self.configs[0], lambda _: self._load())

    def _load(self) -> list[Predictor]:
        first_on: dict[str, Predictor] = {}
        members = []
        with ExitStack() as loaded:
            for config in self.configs:
                sibling = first_on.get(config.device) if self.share_weights else None
                member = loaded.enter_context(sibling.clone() if sibling else create_predictor(config))
                first_on.setdefault(config.device, member)
                members.append(member)
            loaded.pop_all()
        return members


def plan(
    config: Config, size: int | None, devices: Iterable[PlaceLike] | PlaceLike | None, share_weights: bool
) -> PoolPlan:
    """Assign the members to the devices round-robin, and divide the cores among them."""
    names = [config.device] if devices is None else _device_names(config, devices)
    if size is None:
        size = config.pool_size or _default_size(config, names)
    size = whole_number("size", size, 1, MAX_POOL_SIZE)
    if size < len(names):
        raise ArgumentError(
            f"A pool of {size} cannot use {len(names)} devices. Raise its size or name fewer devices."
        )
    threads = config.threads or max(1, cores.usable_cores() // size)
    placed = [names[index % len(names)] for index in range(size)]
    configs = {}
    for name in names:
        # Members that share weights share onnxruntime's helper threads too, and each brings its own thread.
        sharers = placed.count(name) if share_weights else 1
        configs[name] = config.replace(device=name, threads=min(sharers * (threads - 1) + 1, MAX_THREADS))
    return PoolPlan([configs[name] for name in placed], threads, share_weights)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int, if it is one within the bounds."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise ArgumentError(
            f"{name} must be a whole number from {least} to {most:,}, but it is {brief(value)}."
        )
    return operator.index(value)


def _device_names(config: Config, devices: Iterable[PlaceLike] | PlaceLike) -> list[str]:
    listed = [devices] if isinstance(devices, str | Place) or not isinstance(devices, Iterable) else devices
    if names := [config.replace(device=device).device for device in listed]:
        return names
    raise ArgumentError("devices is empty. Name one or more, as in ['cuda:0', 'cuda:1'], or leave it out.")


def _default_size(config: Config, names: list[str]) -> int:
    if names == ["cpu"] or (names == ["auto"] and engine.cuda_problem()):
        return min(max(1, cores.usable_cores() // (config.threads or 1)), MAX_POOL_SIZE)
    return len(names)
