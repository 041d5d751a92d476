"""Run a padded model on packed sequences: group, pad, run, unpad."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorbind.config.ragged import Ragged
from tensorbind.errors import RunCancelledError, RunError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.ragged.step import checks
from tensorbind.ragged.step.bisection import FailureBisector
from tensorbind.ragged.step.fitting import fit
from tensorbind.ragged.step.padding import Batch, Padder, read_batch
from tensorbind.ragged.step.placement import RowPlacement
from tensorbind.ragged.step.planning import Group, Planner
from tensorbind.ragged.step.probing import settle_guesses
from tensorbind.ragged.step.unpadding import Collector, OwnLengthsCollector, element_shape
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.lod import LoD

RunModel: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]


class PaddedModel:
    def __init__(
        self,
        ragged: Ragged,
        inputs: checks.Specs,
        outputs: checks.Specs,
        place: Place,
        threads: int,
        stream: Stream | None,
        trial: RunModel | None,
        counts: Counter[str],
    ) -> None:
        self._ragged = ragged
        self._stream = stream
        self._layout = layout = fit(ragged, inputs, outputs)
        self._planner = Planner(ragged, layout, place, threads)
        self._padder = Padder(ragged, layout, place, counts)
        self._bisector = FailureBisector(layout, self._planner)
        if trial is not None:
            settle_guesses(layout, inputs, self._planner, lambda *run: self._attempt(trial, *run)[0])
        self._results = {
            name: BufferPool(checks.element_type(tensor.spec), place, counts)
            for name, tensor in layout.outputs.items()
            if tensor.spec.is_bindable
        }
        self._unconfirmed = [tensor for tensor in layout.outputs.values() if tensor.guessed]
        self._empty_needs_run = any(tensor.role != "packed" for tensor in layout.outputs.values())
        given = {n: p.user_spec() for n, p in layout.inputs.items() if p.role in ("packed", "per_sequence")}
        given |= {name: inputs[name] for name in layout.shared}
        self.input_specs = [given[name] for name in inputs if name in given]
        self.output_specs = [tensor.user_spec() for tensor in layout.outputs.values()]
        self.buffers = [*self._padder.buffers.values(), *self._results.values()]

    def run(
        self, feeds: Mapping[str, Any], lods: Mapping[str, LoD], run_model: RunModel
    ) -> dict[str, tuple[Any, LoD]]:
        batch = read_batch(self._layout, feeds, lods, self._stream)
        attempt = partial(self._attempt, run_model)
        while True:
            collectors = self._collectors(batch, lods)
            for group in self._groups(batch):
                try:
                    results, placements = attempt(batch, group)
                except RunCancelledError:
                    raise
                except RunError as error:
                    if (explained := self._bisector.explain(error, batch, group, attempt)) is None:
                        break
                    if explained is error:
                        raise
                    raise explained from error
                for collector in collectors.values():
                    collector.add(results, group, placements)
                del results  # Frees the model's output buffers for the next run.
                if self._unconfirmed:
                    self._confirm(batch, group, run_model)
            else:
                return {name: collector.finish(lods) for name, collector in collectors.items()}

    def _groups(self, batch: Batch) -> list[Group]:
        count = len(batch.lengths)
        wanted = np.arange(count) if self._empty_needs_run else np.flatnonzero(batch.lengths.any(axis=1))
        if len(wanted):
            return list(self._planner.plan(batch.lengths, wanted))
        # Only a run tells the shape of a row, and many models refuse a length of zero.
        widths = tuple(width or 1 for width in self._planner.least_widths(batch.lengths[0]))
        return [self._planner.group(np.arange(1), widths)]

    def _attempt(
        self, run_model: RunModel, batch: Batch, group: Group
    ) -> tuple[Mapping[str, Any], list[RowPlacement]]:
        placements = self._padder.placements(batch, group.indices, group.widths)
        return run_model(self._padder.feeds(batch, group, placements)), placements

    def _collectors(self, batch: Batch, lods: Mapping[str, LoD]) -> dict[str, Collector]:
        collectors: dict[str, Collector] = {}
        for name, tensor in self._layout.outputs.items():
            common = tensor, batch, self._results.get(name), self._stream
            if tensor.role == "own_lengths":
                outer, left = lods[self._ragged.inputs[0]][:-1], self._ragged.padding == "left"
                collectors[name] = OwnLengthsCollector(*common, outer, left=left)
            else:
                collectors[name] = Collector(*common)
        return collectors

    def _confirm(self, batch: Batch, group: Group, run_model: RunModel) -> None:
        """An unnamed axis may equal the length by chance, so try one other length, once."""
        pairs = zip(self._layout.length_axes, group.widths, strict=True)
        wider = self._planner.group(group.indices[:1], tuple(t.fixed or width + 1 for t, width in pairs))
        try:
            results, _ = self._attempt(run_model, batch, wider)
        except RunCancelledError:
            raise
        except RunError:
            return  # That length is beyond the model. A later run can tell.
        for tensor in self._unconfirmed:
            element_shape(tensor, results[tensor.spec.name].shape, wider)
        self._unconfirmed = []
