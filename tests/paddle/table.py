"""Runs the cases of the table of verified forms on Paddle."""

import json
from dataclasses import dataclass

import numpy as np

from tensorbind import Config, Predictor
from tensorbind.paddle.conversion.build import Build
from tensorbind.paddle.conversion.checking import difference, run
from tensorbind.paddle.conversion.reference import Data, run_on_paddle
from tensorbind.paddle.forms.signatures import JSON, PDMODEL, signatures
from tensorbind.paddle.forms.table import Tensor, cases
from tensorbind.paddle.program.source import Source
from tests.paddle import peers
from tests.paddle.files import PROGRAMS
from tests.paddle.tensors import filled


@dataclass
class Trial:
    """One program that holds some cases of an operator."""

    key: str
    cases: list
    sample: dict
    source: Source | None = None
    counts: list | None = None
    """How many outputs each case has."""
    expected: dict | str = ""
    """Paddle's outputs, or its error."""


def trials(chosen, suffix, folder, judge=None):
    """A Trial for each pair of an operator's key and its cases."""
    made, described = [], []
    for key, own in chosen:
        signature, random, sample = signatures()[key], np.random.default_rng(0), {}
        arguments = [each for each in signature.arguments.values() if each.exists_in(suffix)]
        listed = [[_described(each, case[each.name], sample, random) for each in arguments] for case in own]
        described.append({"kind": signature.kinds[suffix], "outputs": signature.outputs, "cases": listed})
        made.append(Trial(key, own, sample))
    (folder / "cases.json").write_text(json.dumps(described))
    peers.run(peers.paddle() if suffix == JSON else peers.paddle_2(), PROGRAMS / "cases.py", folder)

    jobs = {}
    for number, trial in enumerate(made):
        if isinstance(written := json.loads((folder / f"{number}.counts").read_text()), str):
            trial.expected = written
            continue
        trial.counts, trial.source = written, Source((folder / str(number)).read_bytes(), None, trial.key, "")
        # The newest Paddle is the judge, except of operators that only older programs have.
        usual = peers.paddle_2 if trial.key.startswith("/") else peers.paddle
        jobs.setdefault(judge or usual, []).append(trial)
    for python, listed in jobs.items():
        results = run_on_paddle(python(), suffix, [(trial.source, [trial.sample]) for trial in listed])
        for trial, (result,) in zip(listed, results, strict=True):
            trial.expected = result
    return made


def _described(argument, value, sample, random):
    given = {"tensors": None, "value": None, **vars(argument)}
    if not isinstance(value, Tensor | tuple):
        return given | {"value": value}
    given["tensors"] = []
    for tensor in value if isinstance(value, tuple) else [value]:
        (array, lod), name, is_stored = filled(tensor, random), f"in{len(sample)}", "stored" in tensor.recipe
        if not is_stored:
            sample[name] = Data(array, lod)
        given["tensors"].append(
            {
                "name": name,
                "element": tensor.element,
                "shape": array.shape,
                "levels": len(lod),
                "is_array": "array" in tensor.recipe,
                "stored": array.tolist() if is_stored else None,
            }
        )
    return given


def faults(trial):
    """Each way in which tensorbind's results are not Paddle's, with its case."""
    assert not isinstance(trial.expected, str), trial.expected
    build = Build(trial.source)
    found = run(Predictor(Config(build.model()[0].SerializeToString(), threads=1)), trial.sample)
    owners = [case for case, count in zip(trial.cases, trial.counts, strict=True) for _ in range(count)]
    has_lod = bool(build.lowered.writer.offsets)
    pairs = zip(owners, trial.expected.values(), found.values(), strict=True)
    differences = [(case, difference(wanted, ours, has_lod)) for case, wanted, ours in pairs]
    return [*build.unverified, *(f"{case}: {fault}" for case, fault in differences if fault)]


def with_a_lod(key):
    """Some of the operator's cases, with a LoD on the first input. None where it makes a LoD of its own."""
    name, found = next(iter(signatures()[key].arguments)), []
    for case in cases(key, PDMODEL) if not key.startswith(("/sequence", "distribute", "concat")) else ():
        if isinstance(tensor := case[name], Tensor) and tensor.element in ("float32", "int64"):
            array, lod = filled(tensor, np.random.default_rng(0))
            if array.ndim and array.size and not lod and "array" not in tensor.recipe:
                found.append(case | {name: Tensor(tensor.element, (*tensor.recipe, f"[[0,{len(array)}]]"))})
    return found[:: len(found) // 4 + 1]


def passes_lod_on(trial):
    """For each case whose first output has as many rows as its first input, whether Paddle gave it a LoD."""
    assert not isinstance(trial.expected, str), (trial.key, trial.expected)
    outputs, inputs = list(trial.expected.values()), [each for each in trial.sample.values() if each.lod]
    pairs = zip(inputs, np.cumsum([0, *trial.counts[:-1]]), strict=False)
    return {
        bool(outputs[at].lod) for given, at in pairs if outputs[at].array.shape[:1] == given.array.shape[:1]
    }
