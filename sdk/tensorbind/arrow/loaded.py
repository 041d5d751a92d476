"""The models that this process has loaded for BatchPredictors.

They are kept here, not on the function, because a worker unpickles the function anew for every task.
"""

import os
from functools import lru_cache

from tensorbind.bounded import BoundedDict
from tensorbind.config import Config
from tensorbind.config.config import MAX_THREADS
from tensorbind.errors import ModelError
from tensorbind.locks import SafeLock
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.lease import Lease
from tensorbind.predictor import create_predictor
from tensorbind.process import after_fork
from tensorbind.runtime import model_version
from tensorbind.runtime.diagnose.source import check_model_source, title

MOST_MODELS = 4

_lock = SafeLock()
_models = BoundedDict[tuple[Config, str], Dispatcher](MOST_MODELS)
_checksum = lru_cache(maxsize=64)(model_version.checksum)


def current_version(config: Config) -> str | None:
    """What the model's files hold now, or None if this machine lacks them. Blocks if they are new."""
    found = model_version.stamps(config)
    return _checksum(found) if all(mark for _, mark in found) else None


class Job:
    """Work that keeps to one version of a model: the one given, or else the one that it finds at first."""

    def __init__(self, config: Config, version: str | None = None) -> None:
        self._config, self._version = config, version
        self._workers: Dispatcher | None = None

    def borrowed(self) -> Lease:
        """For `with`: a predictor that no other thread is using. All of one version share their weights."""
        if self._workers is None:
            with _lock:
                version, self._workers = model_version.from_one_version(self._config, self._find)
                _models.pop((self._config, version), None)
                _models.put((self._config, version), self._workers)  # As the newest.
        return Lease(self._workers)

    def _find(self, found: model_version.Stamps) -> tuple[str, Dispatcher]:
        config = self._config
        if self._version is None:
            check_model_source(config.model)
        version = self._version or _checksum(found)
        if (workers := _models.get((config, version))) is not None:
            return version, workers
        check_model_source(config.model)
        if version != _checksum(found):
            raise ModelError(
                f"{title(config.model)} is not the version that this job began with, when its BatchPredictor "
                "was pickled. Start the job again, with the same files on every worker."
            )
        return version, Dispatcher([create_predictor(_with_worker_threads(config))], 1, grows=True)


def _with_worker_threads(config: Config) -> Config:
    """Spark and Dask tell each worker its share of the cores in OMP_NUM_THREADS."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    if config.threads is None and share.isdecimal() and 1 <= int(share) <= MAX_THREADS:
        return config.replace(threads=int(share))
    return config


def _start_afresh() -> None:
    global _lock
    _lock = SafeLock()
    _models.clear()


after_fork(_start_afresh)
