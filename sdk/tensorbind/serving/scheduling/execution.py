"""Runs jobs on a predictor: joins their inputs, and parts the outputs again."""

import logging
from collections.abc import Iterator
from itertools import accumulate, pairwise
from time import perf_counter_ns

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.predictor import Predictor
from tensorbind.serving.failures import for_client
from tensorbind.serving.interface import Interface, Port, reshaped
from tensorbind.serving.logs import log
from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.classification import top_classes
from tensorbind.serving.protocol.messages import InferResponse, RequestedOutput, WireTensor
from tensorbind.serving.protocol.pieces import Scattered
from tensorbind.serving.scheduling.admission import on_host
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.settings import Limits
from tensorbind.serving.statistics import Execution
from tensorbind.tensor import Tensor

# Below this size a copy costs less than binding other memory.
_WORTH_SHARING = 64 << 10


class _RowsMixedError(Exception):
    """An output does not have one row for each row of the inputs."""


class BatchRunner:
    """Any number of threads may use it at once, each with a predictor of its own."""

    def __init__(
        self,
        name: str,
        version: str,
        interface: Interface,
        limits: Limits,
        inline: Predictor | None,
        *,
        joins: bool,
    ) -> None:
        self._name, self._version = name, version
        self._interface = interface
        self._limits = limits
        self._optional = [
            name for name, port in interface.inputs.items() if port.optional and not port.lod_of
        ]
        self.joins = joins
        # The pool unsets its members' inputs between calls, so only the event loop's views last.
        self._inline = inline
        self._inline_views: dict[str, Array] = {}

    def run(self, predictor: Predictor, jobs: list[Job]) -> list[Execution]:
        """Give every job its outcome. A batch that fails is halved until the jobs at fault are alone."""
        try:
            return [self._run_together(predictor, jobs)]
        except _RowsMixedError as error:
            self.joins = False
            log(logging.WARNING, "batching stopped", model=self._name, cause=str(error))
            parts = [[job] for job in jobs]
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].outcome = for_client(error)
                return []
            parts = [jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]]
        return [execution for part in parts for execution in self.run(predictor, part)]

    def _run_together(self, predictor: Predictor, jobs: list[Job]) -> Execution:
        first, began = jobs[0], perf_counter_ns()
        lent: list[str] = []
        try:
            if self._interface.is_stateful:
                predictor.reset_state() if first.state is None else predictor.set_state(first.state)
            if len(jobs) == 1:
                _fill(predictor, first, lent, self._inline_views if predictor is self._inline else {})
            else:
                _fill_joined(predictor, jobs)
            filled = perf_counter_ns()
            predictor.run()
            computed = perf_counter_ns()
            self._answer(predictor, jobs)
            if self._interface.is_stateful:
                step = first.request.sequence
                first.state = None if step and step.end else predictor.get_state()
        finally:
            # Inputs persist, and the next client must inherit neither this one's values nor its memory.
            for name in lent + self._optional:
                predictor.get_input_handle(name).unset()
        rows = first.rows if len(jobs) == 1 else sum(job.rows for job in jobs)
        return Execution(rows, len(jobs), filled - began, computed - filled, perf_counter_ns() - computed)

    def _answer(self, predictor: Predictor, jobs: list[Job]) -> None:
        ports = self._interface.outputs
        if len(jobs) == 1:
            job = jobs[0]
            outputs = [self._whole(predictor, job, each, ports[each.name]) for each in job.outputs]
            job.outcome = InferResponse(self._name, self._version, job.request.id, outputs)
            return
        bounds = [0, *accumulate(job.rows for job in jobs)]
        names = {output.name for job in jobs for output in job.outputs}
        parts = {name: list(_parts(predictor, ports[name], bounds)) for name in names}
        for index, job in enumerate(jobs):
            try:
                outputs = [
                    self._wire(job, each, ports[each.name], parts[each.name][index]) for each in job.outputs
                ]
                job.outcome = InferResponse(self._name, self._version, job.request.id, outputs)
            except Exception as error:
                job.outcome = for_client(error)

    def _whole(self, predictor: Predictor, job: Job, asked: RequestedOutput, port: Port) -> WireTensor:
        handle = predictor.get_output_handle(port.lod_of or port.name)
        if port.lod_of:
            return self._wire(job, asked, port, np.array(handle.lod()[-1], np.int64))
        stays_on_device = asked.span and port.datatype != "BYTES" and handle.place().is_cuda
        if stays_on_device and (span := job.windows[port.name].write_from_device(port.name, handle)):
            return WireTensor(port.name, port.datatype, _outer_shape(port, tuple(handle.shape())), span)
        return self._wire(job, asked, port, _read(handle, port))

    def _wire(self, job: Job, asked: RequestedOutput, port: Port, array: Array) -> WireTensor:
        shape = array.shape if port.inner_shape is None else _outer_shape(port, array.shape)
        if asked.classes:
            by_row = self._interface.classifies_rows and len(shape) > 1
            array = top_classes(
                port.name, array.reshape(shape), asked.classes, port.labels, by_row, self._limits
            )
            return WireTensor(port.name, "BYTES", array.shape, array, asked.binary)
        if asked.span:
            span = job.windows[port.name].write(port.name, tensors.to_binary(array))
            return WireTensor(port.name, port.datatype, shape, span)
        return WireTensor(port.name, port.datatype, shape, array, asked.binary)


def _fill(predictor: Predictor, job: Job, lent: list[str], views: dict[str, Array]) -> None:
    for name, data in job.inputs.items():
        # A view is kept only until the handle is filled in another way.
        handle, view = predictor.get_input_handle(name), views.pop(name, None)
        if isinstance(data, Scattered):
            if view is None or view.shape != data.shape or not view.flags.writeable:
                view = None  # Or the handle could not use that memory again.
                view = _writable(handle, data.shape)
            data.pieces.copy_to(view)
            views[name] = view
        elif (
            not isinstance(data, np.ndarray) or data.nbytes < _WORTH_SHARING or not _can_lend(data, predictor)
        ):
            handle.copy_from_cpu(data)
        else:
            lent.append(name)
            handle.share_external_data(data)
    for name, offsets in job.lods.items():
        predictor.get_input_handle(name).set_lod([offsets.tolist()])


def _writable(handle: Tensor, shape: tensors.Shape) -> Array:
    """A view of the input's own memory. It may hold an earlier request's values, so overwrite all of it."""
    handle.reshape(shape)
    return np.asarray(handle.mutable_data("cpu"))


def _can_lend(array: Array, predictor: Predictor) -> bool:
    return array.flags.aligned and not array.dtype.hasobject and not predictor.place().is_cuda


def _fill_joined(predictor: Predictor, jobs: list[Job]) -> None:
    for name in jobs[0].inputs:
        handle, pieces = predictor.get_input_handle(name), [on_host(job.inputs[name]) for job in jobs]
        if name in jobs[0].shared:
            handle.copy_from_cpu(pieces[0])
        elif pieces[0].dtype.hasobject or sum(piece.nbytes for piece in pieces) < _WORTH_SHARING:
            handle.copy_from_cpu(np.concatenate(pieces))
        else:
            bounds = [0, *accumulate(piece.shape[0] for piece in pieces)]
            target = _writable(handle, (bounds[-1], *pieces[0].shape[1:]))
            for piece, (start, end) in zip(pieces, pairwise(bounds), strict=True):
                if isinstance(piece, Scattered):
                    piece.pieces.copy_to(target[start:end])
                else:
                    target[start:end] = piece
        if name in jobs[0].lods:
            offsets = [0]
            for job in jobs:
                offsets += (job.lods[name][1:] + offsets[-1]).tolist()
            handle.set_lod([offsets])


def _read(handle: Tensor, port: Port) -> Array:
    """The output on the host. A large one is a view, which later runs leave alone."""
    if port.datatype == "BYTES":
        return np.asarray(handle.copy_to_cpu(), object)
    if handle.nbytes() < _WORTH_SHARING or handle.place().is_cuda:
        return np.asarray(handle.copy_to_cpu())
    return np.asarray(handle.data())


def _parts(predictor: Predictor, port: Port, bounds: list[int]) -> Iterator[Array]:
    """Each job's share of an output. `bounds` divides the rows, or the sequences, among the jobs."""
    handle = predictor.get_output_handle(port.lod_of or port.name)
    if port.ragged or port.lod_of:
        offsets = np.array(handle.lod()[-1], np.int64)
        if port.lod_of:
            return (offsets[start : end + 1] - offsets[start] for start, end in pairwise(bounds))
        bounds = offsets[bounds].tolist()
    array = _read(handle, port)
    if array.shape[:1] != (bounds[-1],):
        raise _RowsMixedError(f"output {port.name!r} has shape {list(array.shape)} for {bounds[-1]} rows")
    return (array[start:end] for start, end in pairwise(bounds))


def _outer_shape(port: Port, shape: tensors.Shape) -> tensors.Shape:
    if port.inner_shape is None or port.shape is None:
        return shape
    return reshaped(shape, port.inner_shape, port.shape)
