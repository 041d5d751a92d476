"""onnxruntime as it is ordinarily used, for comparisons."""

from typing import Any

from tensorbind.config import Config
from tensorbind.runtime import loading, options
from tensorbind.runtime.session import choose_place


def plain_session(config: Config) -> Any:
    """An InferenceSession with the Config's model, device and threads, and onnxruntime's own spinning."""
    config = config.replace(spinning=config.spinning is not False, cuda_graphs=False, profile=None)
    place = choose_place(config)
    return loading.load(config, place, options.providers(config, place, None)).session
