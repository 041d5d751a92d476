import json
from pathlib import Path

import numpy as np
import pytest

from tests.tools import zoo


def test_two_devices_agree(cli, cuda_device):
    found = cli(
        "compare", "model.onnx", "--device", "cpu", "--device", cuda_device, "--rtol", 0.01, "--json"
    ).json
    assert (found["reference"], found["other"]) == ("model.onnx on cpu", f"model.onnx on {cuda_device}")
    assert (found["match"], found["generated"]) == (True, ["x"])


def test_two_configs_agree(cli):
    Path("plain.json").write_text('// As exported.\n{"model": "model.onnx", "optimization": "none"}')
    assert "The outputs match" in cli("compare", "model.onnx", "plain.json").out


def test_a_changed_model_fails_until_the_tolerance_allows_it(cli):
    zoo.save("other.onnx", zoo.linear(zoo.WEIGHTS * np.float32(1.01)))
    [output] = cli("compare", "model.onnx", "other.onnx", "--json", status=1).json["outputs"]
    assert (output["mismatched"], output["total"]) == (2, 2)
    assert output["max_rel_error"] == pytest.approx(0.01, rel=1e-3)
    cli("compare", "model.onnx", "other.onnx", "--rtol", 0.02)
    cli("compare", "model.onnx", "other.onnx", "--atol", 1)


def test_a_half_precision_export_with_other_names_gets_the_same_values(cli):
    zoo.save("full.onnx", zoo.identity("float[n, 4]"))
    zoo.save("half.onnx", zoo.renamed(zoo.identity("float16[n, 4]"), "pixels"))
    cli("compare", "full.onnx", "half.onnx", status=1)
    cli("compare", "full.onnx", "half.onnx", "--rtol", 1e-3)


def test_saved_outputs_are_held_against_a_model_on_real_inputs_only(cli):
    np.save("x.npy", zoo.X)
    np.save("y.npy", zoo.Y)
    Path("y.json").write_text(json.dumps({"y": zoo.Y.tolist()}))
    cli("compare", "y.npy", "model.onnx", "-i", "x.npy")
    cli("compare", "model.onnx", "y.json", "-i", "x.npy")
    assert "No data for 'x'" in cli("compare", "y.npy", "model.onnx", status=2).err


@pytest.mark.parametrize(
    ("before", "after", "problem"),
    [
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], None),
        (2.0, 2, None),
        ([1 + 1j], [1 + 1j], None),
        ([[1.0, 2], [3, 4]], [[1.1, 2], [9, 4]], "at [1, 0]: 9.0, not 3.0"),
        ([1.0, 2], [5.0, np.nan], "at [1]: nan, not 2.0"),
        ([np.inf], [-np.inf], "at [0]: -inf, not inf"),
        ([2**60], [2**60 + 1], f"at [0]: {2**60 + 1}, not {2**60}"),
        (np.uint8([0]), np.uint8([255]), "at [0]: 255, not 0"),
        ([True], [False], "at [0]: False, not True"),
        (["a", "b"], ["a", "c"], "at [1]: 'c', not 'b'"),
        (["é"], ["é".encode()], None),
        (["1"], [1], "text on one side and numbers on the other"),
        ([1.0, 1], [[1.0, 1]], "shape [1, 2], not [2]"),
    ],
)
def test_the_worst_difference_is_named(cli, before, after, problem):
    np.savez("a.npz", y=before)
    np.savez("b.npz", y=after)
    status = int(problem is not None)
    assert cli("compare", "a.npz", "b.npz", "--json", status=status).json["outputs"][0]["problem"] == problem
    assert (problem or "ok") in cli("compare", "a.npz", "b.npz", status=status).out


def test_an_output_on_one_side_alone_is_a_difference(cli):
    np.savez("a.npz", y=[1.0], z=[2.0])
    np.savez("b.npz", y=[1.0])
    assert "missing from the other side" in cli("compare", "a.npz", "b.npz", status=1).out
    assert "missing from the reference" in cli("compare", "b.npz", "a.npz", status=1).out
    cli("compare", "a.npz", "b.npz", "--only", "y")
    cli("compare", "a.npz", "b.npz", "--only", "z", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.onnx"], "two things to compare"),
        (["model.onnx", "model.onnx", "--rtol", "nan"], "rtol must be"),
        (["model.onnx", "model.onnx", "--atol", "-1"], "atol must be"),
        (["a.npz", "a.npz", "--only", "w"], "no output 'w'"),
        (["a.npz", "one.npy"], "--only NAME"),
        (["nothing.json", "nothing.json"], "any output to compare"),
        (["uneven.json", "one.npy"], "no rectangular array"),
        (["a.npz", "--device", "cpu", "--device", "cuda"], "not a model"),
    ],
)
def test_what_cannot_be_compared_is_an_error_and_not_a_difference(cli, arguments, message):
    np.savez("a.npz", y=[1.0], z=[2.0])
    np.save("one.npy", [1.0])
    Path("nothing.json").write_text("{}")
    Path("uneven.json").write_text("[[1], [2, 3]]")
    assert message in cli("compare", *arguments, status=2).err


@pytest.mark.parametrize(
    ("declared", "shape", "name"),
    [("float[n]", [3], "y.csv"), ("float", [], "y.csv")],
)
def test_saved_outputs_match_their_model_in_a_format_that_loses_axes(cli, declared, shape, name):
    zoo.save("same.onnx", zoo.identity(declared))
    np.save("a.npy", np.ones(shape, np.float32))
    cli("run", "same.onnx", "-i", "a.npy", "-o", name)
    cli("compare", name, "same.onnx", "-i", "a.npy")
    cli("compare", "same.onnx", name, "-i", "a.npy")


@pytest.mark.parametrize("parts", [["y", "y.lod0"], ["y.0", "y.1"], ["y.keys", "y.values"]])
def test_only_covers_every_part_of_an_output(cli, parts):
    np.savez("a.npz", z=[0], **{parts[0]: [1], parts[1]: [2]})
    np.savez("b.npz", z=[9], **{parts[0]: [1], parts[1]: [3]})
    outputs = cli("compare", "a.npz", "b.npz", "--only", "y", "--json", status=1).json["outputs"]
    assert {one["name"]: one["match"] for one in outputs} == {parts[0]: True, parts[1]: False}


@pytest.mark.parametrize("option", [["--device", "cpu", "--device", "cuda"], ["--input", "a.npy"]])
def test_options_for_a_run_are_refused_when_nothing_runs(cli, option):
    np.save("a.npy", zoo.X)
    assert "both saved outputs" in cli("compare", "a.npy", "a.npy", *option, status=2).err
