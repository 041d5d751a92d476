"""onnxruntime as it is ordinarily used, for comparisons."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorbind.config import Config
from tensorbind.graph.specs import spec_of
from tensorbind.place import CPU
from tensorbind.runtime import loading, optimizing, options
from tensorbind.runtime.control import RunControl, watchdog
from tensorbind.runtime.failures import run_failure
from tensorbind.runtime.session import choose_place
from tensorbind.tensor.convert import to_array

_MOST_SECONDS = 120  # On random input, a model that loops may never stop.


def plain_session(config: Config) -> Any:
    """A session with the Config's outputs, device and threads, onnxruntime's own spinning, and no passes."""
    config = config.replace(spinning=config.spinning is not False, cuda_graphs=False, profile=None)
    place = choose_place(config)
    config = optimizing.prepare(config.replace(passes=False), place.kind, False).config
    return loading.load(config, place, options.providers(config, place, None)).session


def load_on_cpu(model: bytes) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """The function that runs `model`, for graph/ to compare whole models. Results are the caller's own."""
    config = Config(model)
    loaded = loading.load(config, CPU, options.providers(config, CPU, None))
    specs = {value.name: spec_of(value, is_scalar=False) for value in loaded.session.get_inputs()}
    names = [value.name for value in loaded.session.get_outputs()]

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        feeds = dict(inputs)
        for name, spec in specs.items():
            if name in feeds and spec.is_bindable:
                feeds[name] = np.asarray(to_array(feeds[name], spec.dtype, f"Input {name!r}"), order="C")
        control = RunControl(options.run_options(config))
        try:
            watchdog.watch(control, _MOST_SECONDS)
            return dict(zip(names, loaded.run_plain(names, feeds, *control.options), strict=True))
        except Exception as error:
            control.raise_if_stopped()
            raise run_failure(error, CPU, feeds) from None
        finally:
            watchdog.forget(control)

    return run
