"""Loads a stand-in: on the rewritten model where that is known to be safe, and otherwise as it is."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbind.config import Config
from tensorbind.dtypes import Array
from tensorbind.errors import ModelError
from tensorbind.graph.specs import spec_of
from tensorbind.ort.examining import LeftAloneError, Probe, Providers, check_readable_options
from tensorbind.place import Place
from tensorbind.ragged.step.regrouping import Regrouper, regrouper_for
from tensorbind.runtime import model_version, optimizing, weights
from tensorbind.runtime.cores import usable_cores
from tensorbind.runtime.diagnose.source import skeleton
from tensorbind.runtime.engine import CPU_PROVIDER
from tensorbind.runtime.environment import ort
from tensorbind.runtime.failures import run_failure, tidy
from tensorbind.runtime.optimizing import AppliedPasses

if TYPE_CHECKING:
    import onnx

Create = Callable[[Any, Any], None]
"""onnxruntime's own load, of the model and with the options that the session's fields name."""


@dataclass(frozen=True)
class Speedups:
    passes: AppliedPasses
    regrouper: Regrouper | None = None

    @classmethod
    def none(cls, reason: str) -> "Speedups":
        return cls(AppliedPasses({}, {"all": reason}))

    def __str__(self) -> str:
        passes = self.passes
        if (reason := passes.left_out.get("all")) and not passes.unpads:
            return f"runs as it is, because {' '.join(reason.split()).rstrip('.')}"
        parts = [f"applied {', '.join(passes.applied) or 'no pass'}"]
        if passes.unpads or passes.unpad_obstacle:
            parts.append(
                "drops padding" if passes.unpads else f"keeps padding, because {passes.unpad_obstacle}"
            )
        return "; ".join(parts)


class _Declared(NamedTuple):
    """An output as the original model shows it. Only onnxruntime can make a NodeArg."""

    name: str
    type: str
    shape: list[Any]


def load(
    session: Any, create: Create, providers: Providers, unpad: bool | str, *, disables_optimizers: bool
) -> Speedups:
    """Fill the session's fields. Blocks. It raises what onnxruntime would, and nothing else."""
    options = session._sess_options
    try:
        if disables_optimizers or session._read_config_from_model:
            raise LeftAloneError("it turns optimisers off, or takes its options from the model")
        if options is not None:
            check_readable_options(options)
        config = _config_of(session, unpad)
        version = model_version.stamps(config)
        probe = Probe.load(config, version, options, providers)
        providers, place = probe.started(providers), probe.place()
        probe.check_overrides()
        if place.is_cuda and options is not None:  # An override counts only on the device that reads it.
            Probe.load(config, version, options, ([CPU_PROVIDER], None)).check_overrides()
    except Exception as error:  # If the model or an argument is at fault, onnxruntime will now say so.
        reason = str(error)
    else:
        return _Loader(session, config.replace(device=str(place)), version, place, probe).load(
            create, providers
        )
    create(*providers)
    return Speedups.none(reason)


def _config_of(session: Any, unpad: bool | str) -> Config:
    """Raises LeftAloneError if a quick look shows that there is nothing to gain."""
    # Absolute first, since a Config would take "~" for the home folder, and onnxruntime does not.
    model = Path(os.fsdecode(session._model_path)).absolute() if session._model_path else session._model_bytes
    if isinstance(model, Path) and model.suffix.lower() == ".ort":
        raise LeftAloneError("the model is in onnxruntime's own format")
    config = Config(model, unpad=unpad)
    names, obstacle = optimizing.chosen_passes(config, "cpu")
    if obstacle or not (names or b"mask" in skeleton(model).lower()):
        raise LeftAloneError(obstacle or "no pass suits it, and it has no mask")
    return config


class _Loader:
    """It is also the `Masked` model that a Regrouper is made for."""

    def __init__(
        self, session: Any, config: Config, version: model_version.Stamps, place: Place, probe: Probe
    ) -> None:
        self._session, self._probe = session, probe
        self.config, self.version, self.place = config, version, place
        self._threads = probe.copy_of_options().intra_op_num_threads or usable_cores()

    def load(self, create: Create, providers: Providers) -> Speedups:
        session = self._session
        _, prepared = optimizing.load(
            self.config,
            self.place,
            self._threads,
            lambda config: self._open(config, lambda: create(*providers)),
        )
        session._fallback_providers = self._probe.session._fallback_providers
        shapes = prepared.output_shapes
        session._outputs_meta = [
            each
            if shapes.get(each.name, each.shape) == each.shape
            else _Declared(each.name, each.type, shapes[each.name])
            for each in session._outputs_meta
        ]
        self.inputs = [spec_of(value, is_scalar=False) for value in session._inputs_meta]
        self.outputs = [spec_of(value, is_scalar=False) for value in session._outputs_meta]
        try:
            found = regrouper_for(self, self._threads, any)
        except Exception as error:  # Like a pass, it never fails a load.
            found = f"the graph could not be followed ({tidy(str(error))})"
        if isinstance(found, Regrouper):
            return Speedups(replace(prepared.passes, unpads=True), found)
        return Speedups(replace(prepared.passes, unpad_obstacle=found))

    def _open(self, config: Config, create: Callable[[], None]) -> None:
        """Afterwards the session's fields name the caller's model, which libraries read and copy."""
        if config.model == self.config.model:
            create()
            return
        session, folder = self._session, config.external_data_dir
        own, options = (session._model_path, session._model_bytes), session._sess_options
        # The folder of external weights is an option. The caller's options may serve other models too.
        session._sess_options = self._probe.copy_of_options() if folder else options
        try:
            with weights.prepared(config.model, folder, session._sess_options, private=False) as source:
                is_path = isinstance(source, Path)
                session._model_path, session._model_bytes = (str(source), None) if is_path else (None, source)
                create()
        except Exception as error:
            session._sess_options = options
            raise ModelError(tidy(str(error))) from None
        finally:
            session._model_path, session._model_bytes = own
        if folder:
            session._sess_options = self._probe.copy_of_options()

    @property
    def graph(self) -> "onnx.ModelProto | None":
        from tensorbind.runtime.rewriting import selected_graph  # It imports onnx, which is slow.

        graph = selected_graph(self.config)
        return graph if model_version.stamps(self.config) == self.version else None

    def run_arrays(self, feeds: dict[str, Array]) -> Mapping[str, Any]:
        names, quiet = [spec.name for spec in self.outputs], ort().RunOptions()
        quiet.log_severity_level = 4
        try:
            return dict(zip(names, self._session._sess.run(names, feeds, quiet), strict=True))
        except Exception as error:
            raise run_failure(error, self.place, feeds) from None
