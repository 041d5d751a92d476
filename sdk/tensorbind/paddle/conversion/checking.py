"""Compares a conversion with Paddle, and finds the first operator at which they part."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tensorbind.config import Config
from tensorbind.errors import ArgumentError, RunError, RunTimeoutError, ShapeError
from tensorbind.graph.comparison import scaled_error
from tensorbind.paddle.conversion.build import Build
from tensorbind.paddle.conversion.reference import Data, Named, Python, run_on_paddle
from tensorbind.paddle.conversion.samples import made_up_samples
from tensorbind.paddle.errors import ConversionError, MismatchError
from tensorbind.paddle.lowering.program import probe_name
from tensorbind.paddle.program.model import COPY, IF, Operation, walk
from tensorbind.paddle.program.parsing import format_of
from tensorbind.predictor import Predictor
from tensorbind.tensor import Tensor

TOLERANCE = 1e-4
_MOST_SECONDS = 120  # On random input, a model that loops may never stop.
_GIVE_INPUTS = "Give real data to `tensorbind convert --check`, with --input NAME=FILE."

# Arrays or Tensors by name, several such samples, or a function that makes them for a loaded model.
_Sample: TypeAlias = Mapping[str, Any]
Inputs: TypeAlias = _Sample | Sequence[_Sample] | Callable[[Predictor], Sequence[_Sample]]


def check(build: Build, python: Python, inputs: Inputs | None = None) -> None:
    """Raises MismatchError if the results differ, and ConversionError if they cannot be compared. Blocks."""
    makers = _makers(build)
    doubts = {id(doubt.operation): doubt for doubt in build.lowered.doubts}
    # A later operator may hide the fault of a doubtful one, so its own results are compared too.
    # So are a detector's boxes and scores, since it may find nothing.
    weighed = {name for each in build.program.operations if "nms" in each.kind for name in each.reads}
    probes = [name for name, maker in makers.items() if id(maker) in doubts or name in weighed]
    sides = _Sides(build, python, probes, passes="auto")
    samples = sides.made_up() if inputs is None else sides.given(inputs)
    shown, said = set(), []
    for sample, expected in zip(samples, sides.on_paddle(samples), strict=True):
        if isinstance(expected, str):
            said.append(expected)
            continue
        if faults := sides.faults(sample, expected):
            raise _mismatch(build, python, sample, makers, faults)
        # No elements, or only NaNs, would agree with anything.
        shown |= {id(makers[name]) for name in probes if np.isfinite(expected[name].array).any()}
    if said and (inputs is not None or len(said) == len(samples)):
        cure = "Check the inputs, and that this release of Paddle runs the model." if inputs else _GIVE_INPUTS
        raise ConversionError(
            f"{build.source.origin} cannot be checked, as Paddle did not run it: {said[0]}\n{cure}"
        )
    for key, doubt in doubts.items():
        if key not in shown and build.excerpts.results(doubt.operation):
            if build.is_excerpt:
                raise ConversionError(
                    f"The operator {doubt} of {build.source.origin} gave no values to compare. {_GIVE_INPUTS}"
                )
            # It is in a branch or a loop, or had nothing to work on.
            check(Build(build.excerpts.of(doubt.operation), is_excerpt=True), python)


class _Sides:
    """One model on Paddle and on tensorbind, with some inner variables as outputs. Results go by variable."""

    def __init__(self, build: Build, python: Python, probes: Sequence[str], *, passes: Any) -> None:
        self._build, self._python, outputs = build, python, build.program.outputs
        self._probes = [name for name in probes if name not in outputs.values()]
        self._variables = outputs | {probe_name(name): name for name in self._probes}
        model = build.model(self._probes)[0].SerializeToString()
        self._predictor = Predictor(Config(model, passes=passes, timeout=_MOST_SECONDS))

    def made_up(self) -> list[Named]:
        """Two that run, of different sizes where the model has free ones."""
        found: list[Named] = []
        cause = "they would be too large."
        for choices in made_up_samples(self._build):
            for sample in choices:
                try:
                    self._ours(sample)
                except RunTimeoutError:
                    raise ConversionError(
                        f"The model does not end on generated inputs. {_GIVE_INPUTS}"
                    ) from None
                except (RunError, ShapeError) as error:
                    cause = str(error)
                else:
                    found.append(sample)
                    break
            if len(found) == 2:
                break
        if not found:
            raise ConversionError(
                f"{self._build.source.origin} cannot be checked on generated inputs: {cause}\n{_GIVE_INPUTS}"
            )
        return found

    def given(self, inputs: Inputs) -> list[Named]:
        samples = inputs(self._predictor) if callable(inputs) else inputs
        return [
            self._fitted(each)
            for each in (samples if isinstance(samples, Sequence) and samples else [samples])
        ]

    def _fitted(self, given: Any) -> Named:
        """Copies in the model's own types, which Paddle insists on."""
        predictor, sample = self._predictor, {}
        if not isinstance(given, Mapping) or set(given) != set(predictor.get_input_names()):
            raise ArgumentError(f"The inputs must be a dict with the keys {predictor.get_input_names()}.")
        for name, value in given.items():
            handle, is_tensor = predictor.get_input_handle(name), isinstance(value, Tensor)
            handle.copy_from_cpu(value.copy_to_cpu() if is_tensor else value)
            sample[name] = Data(handle.copy_to_cpu(), value.lod() if is_tensor else [])
        self.faults(sample, {})  # Raises for a missing LoD, which Paddle might not survive.
        return sample

    def on_paddle(self, samples: Sequence[Named]) -> list[Named | str]:
        program = self._build.program
        source = replace(
            self._build.source, program=format_of(program).with_more_outputs(program, self._probes)
        )
        (runs,) = run_on_paddle(self._python, program.suffix, [(source, samples)])
        return [
            run if isinstance(run, str) else dict(zip(self._variables.values(), run.values(), strict=True))
            for run in runs
        ]

    def faults(self, sample: Named, expected: Named) -> dict[str | None, str]:
        """How each variable differs. Under None is the error, if only Paddle can run the sample."""
        try:
            found = self._ours(sample)
        except RunError as error:
            return {None: f"only Paddle runs it. {error}"}
        # Where no operator reads a LoD, the outputs have theirs by a simpler rule than Paddle's.
        lods = self._build.program.outputs.values() if self._build.lowered.writer.offsets else ()
        faults = {name: difference(wanted, found[name], name in lods) for name, wanted in expected.items()}
        return {name: fault for name, fault in faults.items() if fault}

    def _ours(self, sample: Named) -> Named:
        results = run(self._predictor, sample)
        return {variable: results[name] for name, variable in self._variables.items()}


def run(predictor: Predictor, sample: Named) -> Named:
    """The caller owns the results. Blocks."""
    for name, data in sample.items():
        handle = predictor.get_input_handle(name)
        handle.copy_from_cpu(data.array)
        handle.set_lod(data.lod)
    predictor.run()
    handles = {name: predictor.get_output_handle(name) for name in predictor.get_output_names()}
    return {name: Data(handle.copy_to_cpu(), handle.lod()) for name, handle in handles.items()}


def difference(expected: Data, found: Data, with_lod: bool) -> str | None:
    wanted, array = expected.array, found.array
    # Paddle 3 drops the one axis that a number had in the release which exported an old program.
    if wanted.shape != array.shape and (wanted.shape, array.shape) != ((), (1,)):
        return f"it has shape {list(array.shape)}, and Paddle's has {list(wanted.shape)}"
    if wanted.dtype != array.dtype:
        return f"it is {array.dtype}, and Paddle's is {wanted.dtype}"
    if (error := scaled_error(wanted, array.reshape(wanted.shape))) == math.inf:
        return "it has other values than Paddle's"
    if error > TOLERANCE:
        return f"it is off by {error:.3g} of its largest magnitude, and at most {TOLERANCE:g} is allowed"
    if with_lod and expected.lod != found.lod:
        return f"it has the LoD {found.lod!s:.100}, and Paddle's has {expected.lod!s:.100}"
    return None


def _makers(build: Build) -> dict[str, Operation]:
    """What can be read after a run, in order, with the outer operation that last writes each."""
    program, scope = build.program, build.lowered.scope
    makers: dict[str, Operation] = {}
    for operation, written in _outer_writes(program.operations, program.suffix):
        for name in written:
            makers.pop(name, None)
            makers[name] = operation
    # What a .json program copies may since have been changed in place.
    hidden = {name for each in walk(program.operations) if each.kind == COPY for name in each.reads}
    hidden = hidden.union(program.parameters.values()).difference(program.outputs.values())
    return {
        name: maker
        for name, maker in makers.items()
        if name in scope and name not in hidden and not scope[name].is_array and scope[name].constant is None
    }


def _outer_writes(operations: Sequence[Operation], suffix: str) -> Iterator[tuple[Operation, list[str]]]:
    before = None
    for operation in operations:
        written = [name for each in walk([operation]) for name in each.writes]
        if operation.kind != COPY:
            before = operation
        if suffix == ".json":  # Only a value with a number of its own can be fetched.
            written = [name for name in written if name[1:].replace(".", "").isdigit()]
        elif operation.kind == IF:  # Its variables are unset if the branch is not taken.
            written = []
        yield before or operation, written


def _mismatch(
    build: Build,
    python: Python,
    sample: Named,
    makers: Mapping[str, Operation],
    faults: dict[str | None, str],
) -> MismatchError:
    """Runs both sides again, with every variable as an output."""
    if None not in faults:
        sides = _Sides(build, python, list(makers), passes=False)
        if not isinstance(expected := sides.on_paddle([sample])[0], str):
            faults = sides.faults(sample, expected) or faults
    name = next((name for name in makers if name in faults), next(iter(faults)))
    maker = makers.get(name or "")
    forms = [str(doubt) for doubt in build.lowered.doubts if doubt.operation is maker]
    place = (
        f"They first part at the operator {forms[0] if forms else maker.kind}, in"
        if maker
        else "They part in"
    )
    shapes = ", ".join(f"{key} {list(data.array.shape)}" for key, data in sample.items())
    error = MismatchError(
        f"The conversion of {build.source.origin} does not give Paddle's results, for the inputs {shapes}. "
        f"{place} {repr(name) if name else 'the run'}: {faults[name]}. "
        "Export the model without that, or run it on Paddle."
    )
    error.operator = maker.kind if maker else None
    return error
