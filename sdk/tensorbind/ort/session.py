"""InferenceSession, and `install`, which gives its methods to onnxruntime's own class.

Since they may end up on that class, the methods call onnxruntime's by name, and not through `super`.
"""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from tensorbind.config.base import brief
from tensorbind.errors import ConfigError
from tensorbind.ort import loading
from tensorbind.ort.examining import ON_THE_CPU
from tensorbind.ort.failures import name_inputs
from tensorbind.ort.loading import Speedups
from tensorbind.runtime.environment import ort
from tensorbind.runtime.installation import warn_of_clash
from tensorbind.runtime.optimizing import AppliedPasses

Unpad: TypeAlias = bool | Literal["auto"]

OFF_VARIABLE, UNPAD_VARIABLE = "TENSORBIND_ORT_DISABLE", "TENSORBIND_ORT_UNPAD"

_Theirs: Any = ort().InferenceSession
_their_init, _their_create, _their_run = _Theirs.__init__, _Theirs._create_inference_session, _Theirs.run
_ARRAYS = frozenset([np.ndarray])
_logger = logging.getLogger("tensorbind.ort")


class InferenceSession(_Theirs):  # type: ignore[misc]
    """onnxruntime's session, on the model as the passes leave it. Any number of threads may call `run`.

    It takes onnxruntime's arguments, and two more by name. `unpad` is as in a Config, and `passes=False`
    leaves this session to onnxruntime.
    """

    # A session from before `install` has only these.
    _tensorbind_unpad: Unpad | None = None
    _tensorbind_is_off = False
    _tensorbind = Speedups.none("the session was made before install()")
    _tensorbind_inputs: frozenset[str] | None = None

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        passes: bool = True,
        unpad: Unpad | None = None,
        **kwargs: Any,
    ) -> None:
        self._tensorbind_is_off = not passes or _is_set(OFF_VARIABLE)
        if unpad is not None:
            self._tensorbind_unpad = _checked(unpad)
        _their_init(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)

    def _create_inference_session(
        self, providers: Any, provider_options: Any, disabled_optimizers: Any = None
    ) -> None:
        """onnxruntime calls this for every load: the first, a fallback, and `set_providers`."""
        self._tensorbind, self._tensorbind_inputs = Speedups.none("the stand-in is turned off"), None
        if self._tensorbind_is_off:
            _their_create(self, providers, provider_options, disabled_optimizers)
            return
        warn_of_clash()
        unpad = self._tensorbind_unpad
        self._tensorbind = loading.load(
            self,
            partial(_their_create, self, disabled_optimizers=disabled_optimizers),
            (providers, provider_options),
            (_is_set(UNPAD_VARIABLE) or "auto") if unpad is None else unpad,
            disables_optimizers=bool(disabled_optimizers),
        )
        if ON_THE_CPU.issuperset(self._providers):  # No other provider can then fail, or capture the run.
            self._tensorbind_inputs = frozenset(value.name for value in self._inputs_meta)
        _logger.info(
            "%s: %s.", repr(self._model_path) if self._model_path else "A model in bytes", self._tensorbind
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As onnxruntime's. The results are new, writable and the caller's own. Blocks."""
        results: list[Any] | None = None
        try:
            names = output_names or [output.name for output in self._outputs_meta]
            regrouper = self._tensorbind.regrouper
            if regrouper and isinstance(input_feed, Mapping) and type(names) in (list, tuple):
                part = partial(_their_run, self, names, run_options=run_options)
                results = regrouper.run(input_feed, names, part)
            # These pass all the checks that onnxruntime makes in Python, which cost a third of a small run.
            if (
                not results
                and type(input_feed) is dict
                and input_feed.keys() == self._tensorbind_inputs
                and _ARRAYS.issuperset(map(type, input_feed.values()))
            ):
                results = self._sess.run(names, input_feed, run_options)
            return results or _their_run(self, names, input_feed, run_options)
        except Exception as error:
            if not self._tensorbind_is_off:
                name_inputs(error, self._inputs_meta, input_feed)
            raise

    def applied_passes(self) -> AppliedPasses:
        """What was rewritten at load and whether padding is dropped, or why not."""
        return copy.deepcopy(self._tensorbind.passes)


def install(*, unpad: Unpad | None = None) -> None:
    """Make every later `onnxruntime.InferenceSession` of this process behave as tensorbind's.

    The class itself is changed, so it does not matter who has imported or subclassed it already. `unpad` is
    as in a Config, for the sessions that do not choose.
    """
    if unpad is not None:
        InferenceSession._tensorbind_unpad = _checked(unpad)
    for name, member in vars(InferenceSession).items():
        if name == "__init__" or not name.startswith("__"):
            setattr(_Theirs, name, member)


def _checked(unpad: Unpad) -> Unpad:
    if not isinstance(unpad, bool) and unpad != "auto":
        raise ConfigError(f"unpad should be True, False or 'auto', but it is {brief(unpad)}.")
    return unpad


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")
