"""The step that drops a batch's padding: `Config(unpad=...)`."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

from tensorbind.dtypes import Array
from tensorbind.ragged.step.regrouping import Regrouper, regrouper_for
from tensorbind.runtime.runner import Runner, Values
from tensorbind.runtime.session import Session
from tensorbind.runtime.table import Outputs
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import read_array, region_of_array, write_array
from tensorbind.tensor.region import Region

_logger = logging.getLogger("tensorbind")
_examined = WeakKeyDictionary[Session, Regrouper | str | None]()


def regrouper_of(session: Session) -> Regrouper | str | None:
    """What drops the padding, or why it stays, or None if there is no mask. The first call may block."""
    if session not in _examined:
        _examined[session] = found = _examine(session)
        if session.config.unpad is True and not isinstance(found, Regrouper):
            reason = found or "no input of shape [batch, length] has 'mask' in its name"
            _logger.warning("unpad=True has no effect, because %s.", reason)
    return _examined[session]


def _examine(session: Session) -> Regrouper | str | None:
    config, obstacle = session.config, None
    if config.state or config.ragged:
        obstacle = "the Config has state or ragged"
    elif config.unpad == "auto":
        obstacle = (
            "another provider runs the model"
            if session.has_other_providers
            else session.passes.left_out.get("all")
        )
    return regrouper_for(session, session.threads, all, obstacle)


class UnpadStep:
    """One for each predictor."""

    def __init__(self, regrouper: Regrouper, runner: Runner) -> None:
        self._regrouper, self._runner = regrouper, runner
        session = runner.session
        self._pools = {
            s.name: BufferPool(s.dtype, session.place, runner.counts) for s in session.outputs if s.dtype
        }

    def run(self, feeds: Values) -> Outputs | None:
        """None if the batch is to run as it is. Blocks. A GPU's rows are regrouped on the host."""
        if self._array(feeds[self._regrouper.mask])[:, -1:].all():
            return None
        arrays = {name: self._array(region) for name, region in feeds.items()}
        if (results := self._regrouper.run(arrays, list(self._pools), self._run_part)) is None:
            return None
        outputs = Outputs()
        for (name, pool), result in zip(self._pools.items(), results, strict=True):
            outputs[name] = pool.reserve(result.shape)
            write_array(outputs[name], result, self._runner.stream)
        return outputs

    def shrink(self) -> int:
        return sum(pool.shrink() for pool in self._pools.values())

    def _run_part(self, arrays: dict[str, Any]) -> list[Array]:
        results = self._runner.run_on({name: region_of_array(array) for name, array in arrays.items()})
        return [self._array(results[name]) for name in self._pools]

    def _array(self, region: Region) -> Array:
        """On the host it is a view, which the next run may overwrite."""
        return read_array(region, self._runner.stream) if region.place.is_cuda else region.host()
