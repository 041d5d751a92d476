"""The models that this process has loaded for BatchPredictors.

They are kept here, not on the function, because a worker unpickles the function anew for every task.
"""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from tensorbind.bounded import BoundedDict
from tensorbind.config import Config
from tensorbind.config.config import MAX_THREADS
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.lease import Lease
from tensorbind.predictor import create_predictor
from tensorbind.process import after_fork

MOST_MODELS = 4

_lock = threading.Lock()
_models = BoundedDict[Hashable, Dispatcher](MOST_MODELS)


def borrowed(config: Config) -> Lease:
    """For `with`: a predictor that no other thread is using. All of one Config share their weights."""
    key = config, _file_version(config)
    with _lock:
        workers = _models.pop(key, None)
        if workers is None:
            workers = Dispatcher([create_predictor(_with_worker_threads(config))], 1, grows=True)
        _models.put(key, workers)  # As the newest.
    return Lease(workers)


def _file_version(config: Config) -> Hashable:
    """Workers outlive jobs, and a model may be replaced between two of them."""
    if isinstance(config.model, Path):
        with suppress(OSError):
            status = config.model.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _with_worker_threads(config: Config) -> Config:
    """Spark and Dask tell each worker its share of the cores in OMP_NUM_THREADS."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    if config.threads is None and share.isdecimal() and 1 <= int(share) <= MAX_THREADS:
        return config.replace(threads=int(share))
    return config


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _models.clear()


after_fork(_start_afresh)
