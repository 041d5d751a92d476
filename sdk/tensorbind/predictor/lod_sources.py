"""Which input's LoD an output carries."""

from collections.abc import Mapping

from tensorbind.errors import ConfigError, suggestion
from tensorbind.graph.specs import TensorSpec
from tensorbind.tensor.lod import LoD


class LoDSources:
    """For each output, the input that the Config names, or else those whose first axis has the same name."""

    def __init__(
        self, stated: Mapping[str, str], inputs: list[TensorSpec], outputs: list[TensorSpec]
    ) -> None:
        for role, names, specs in ("output", stated, outputs), ("input", stated.values(), inputs):
            known = [spec.name for spec in specs]
            for name in set(names) - set(known):
                raise ConfigError(f"output_lod: the model has no {role} {name!r}. {suggestion(name, known)}")
        by_axis: dict[str | None, list[str]] = {}
        for spec in inputs:
            by_axis.setdefault(_first_axis(spec), []).append(spec.name)
        by_axis[None] = []
        self._by_axis = by_axis
        self._stated = stated
        self._axes = {spec.name: _first_axis(spec) for spec in outputs}

    def carry(self, lods: Mapping[str, LoD], results: Mapping[str, object]) -> dict[str, LoD]:
        """The outputs' LoDs. One gets none if its rows differ, or if its sources disagree."""
        carried = {}
        offered = {axis: {lods[n] for n in names if n in lods} for axis, names in self._by_axis.items()}
        for name, axis in self._axes.items():
            rows = getattr(results[name], "shape", ())[:1]
            sources = [lods.get(self._stated[name])] if name in self._stated else offered.get(axis, ())
            fitting = [lod for lod in sources if lod and lod[-1][-1:] == rows]
            if len(fitting) == 1:
                carried[name] = fitting[0]
        return carried


def _first_axis(spec: TensorSpec) -> str | None:
    return spec.shape[0] if spec.shape and isinstance(spec.shape[0], str) else None
