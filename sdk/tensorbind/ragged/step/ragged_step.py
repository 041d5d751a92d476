"""The step around a run that lets a predictor take and give packed sequences."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensorbind.config.ragged import Ragged
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory.cuda.stream import Stream
from tensorbind.ragged.step.checks import check_names
from tensorbind.ragged.step.packed_model import PackedModel
from tensorbind.ragged.step.padded_model import Loaded, PaddedModel, RunModel
from tensorbind.tensor.lod import LoD


class RaggedStep:
    """One for each predictor. Making it raises ConfigError if the settings do not fit the model.

    The first for each loaded model reads its graph and runs it a few times, to learn what may share a run.
    """

    def __init__(
        self,
        ragged: Ragged,
        input_specs: Sequence[TensorSpec],
        output_specs: Sequence[TensorSpec],
        *,
        loaded: Loaded,
        stream: Stream | None,
        run_model: RunModel,
        counts: Counter[str],
    ) -> None:
        inputs = {spec.name: spec for spec in input_specs}
        outputs = {spec.name: spec for spec in output_specs}
        check_names(ragged, inputs, outputs)
        self._model = (
            PackedModel(ragged, inputs, outputs, loaded.place, counts)
            if ragged.offsets
            else PaddedModel(ragged, inputs, outputs, loaded, stream, run_model, counts)
        )
        self.input_specs: list[TensorSpec] = self._model.input_specs
        """As the caller sees them: without the made inputs, and with packed shapes."""
        self.output_specs: list[TensorSpec] = self._model.output_specs

    def run(
        self, feeds: Mapping[str, Any], lods: Mapping[str, LoD], run_model: RunModel
    ) -> tuple[dict[str, Any], dict[str, LoD]]:
        """Each output's value, which never changes while it is held, and the LoD of those that have one.

        `feeds` holds Regions, or arrays of strings, already checked against `input_specs` and `lods`.
        Blocks, though on a GPU the last copies into the results may still be queued.
        """
        results = self._model.run(feeds, lods, run_model)
        values = {name: value for name, (value, _) in results.items()}
        return values, {name: lod for name, (_, lod) in results.items() if lod}

    def shrink(self) -> int:
        """Drop the buffers that nothing holds, and count their bytes."""
        return sum(buffers.shrink() for buffers in self._model.buffers)
