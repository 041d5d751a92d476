"""Folders, streams and several shapes, and checks that refuse to pass on no evidence."""

from pathlib import Path

import numpy as np
import pytest

import tensorbind as tb
from tensorbind import tools
from tensorbind.tools.tune import candidates, contender, search
from tests.tools import zoo


def folder(name, arrays):
    Path(name).mkdir()
    for number, array in enumerate(arrays, 9):
        np.save(f"{name}/{number}.npy", np.float32(array))
    return name


def pair(text, first=1, second=-7):
    for name, weight in ("a", first), ("b", second):
        zoo.save(f"{name}.onnx", zoo.parse(text, w=np.float32(weight)))
    return "a.onnx", "b.onnx"


def recurrent_pair():
    for name, weight in ("a", 1), ("b", -1):
        zoo.save(f"{name}.onnx", zoo.recurrent(weight))
        tb.Config(f"{name}.onnx", state={"hn": "h"}).to_file(f"{name}.toml")
    return "a.toml", "b.toml"


def tuned_with(cli, monkeypatch, model, other, *options):
    """tune's verdict on a candidate that wins every race."""
    planned = [candidates.Candidate("other", lambda config: config.replace(model=Path(other).absolute()))]
    monkeypatch.setattr(search, "candidates", lambda *_, **__: planned)
    monkeypatch.setattr(search, "race", lambda *_: contender.Race(2.0, True, 1.0, 2.0))
    return cli("tune", model, *options, "--seconds", 0.01, "--json").json["trials"][0]["verdict"]


CLIPPED = "(float[n] x) => (float[n] y) { y = Min(x, w) }"


def test_a_folder_runs_in_the_order_of_its_numbers(cli):
    zoo.save("same.onnx", zoo.identity("float[n]"))
    Path(folder("in", [[1], [2], [3]]), "README.md").write_text("Notes.")
    cli("run", "same.onnx", "-i", "in", "-o", "out.npy")
    assert np.load("out.npy").tolist() == [[1], [2], [3]]
    cli("compare", "out.npy", "same.onnx", "-i", "in")
    np.save("in/12.npy", np.float32([4, 5]))
    cli("run", "same.onnx", "-i", "in", "-o", "out.npz")
    assert np.load("out.npz")["y.3"].tolist() == [4, 5]
    cli("compare", "same.onnx", "out.npz", "-i", "in")


def test_one_file_of_a_folder_fails_the_check_and_is_named(cli, monkeypatch):
    models, inputs = pair(CLIPPED, 10, 20), folder("in", [[1, 2], [3, 15], [4]])
    found = cli("compare", *models, "-i", inputs, "--json", status=1).json
    [output] = found["outputs"]
    assert (found["samples"], output["mismatched"], output["total"]) == (3, 1, 5)
    assert output["problem"].startswith("in/10.npy: at [1]")
    assert tuned_with(cli, monkeypatch, *models, "-i", inputs) == "inexact"
    assert tuned_with(cli, monkeypatch, *models, "-i", "in/9.npy") == "kept"


def test_folders_are_paired_and_their_faults_are_named(cli):
    zoo.save("two.onnx", zoo.sum_and_difference())
    options = "-i", f"a={folder('a', [[1], [2]])}", "-i", f"b={folder('b', [[10], [20]])}"
    assert cli("run", "two.onnx", *options, "--json").json["outputs"][0]["values"] == [[11], [22]]
    np.save("b/10.npy", np.ones((2, 2)))
    assert "b/10.npy" in cli("run", "two.onnx", *options, status=2).err
    Path("b/10.npy").unlink()
    assert "a has 2, b has 1" in cli("run", "two.onnx", *options, status=2).err
    assert "has no arrays" in cli("run", "model.onnx", "-i", folder("none", []), status=2).err


@pytest.mark.parametrize("options", [[], ["-i", "x=[[0.5, 0.5, 0.5, 0.5]]"]])
def test_state_is_always_checked_over_many_steps(cli, monkeypatch, options):
    first, second = recurrent_pair()
    assert "step 2: at" in cli("compare", first, second, *options, status=1).out
    assert cli("compare", first, first, *options, "--json").json["samples"] == 16
    assert tuned_with(cli, monkeypatch, first, "b.onnx", *options) == "inexact"


@pytest.mark.parametrize("stream", ["steps.npy", "steps.csv", "steps"])
def test_a_stream_carries_the_state(cli, stream):
    first, second = recurrent_pair()
    steps = np.random.default_rng(0).random((20, 1, 4), np.float32)
    np.save("steps.npy", steps)
    np.savetxt("steps.csv", steps[:, 0], delimiter=",")
    folder("steps", steps)
    cli("run", first, "-i", stream, "-o", "out.npy")
    outputs = np.load("out.npy")
    np.testing.assert_allclose(outputs[1:], np.tanh(outputs[:-1] + steps[1:]), atol=1e-5)
    cli("compare", "out.npy", first, "-i", stream)
    cli("compare", "out.npy", second, "-i", stream, status=1)
    cli("run", first, "-i", "steps/9.npy", "-o", "one.npy")
    assert "of one step" in cli("compare", "one.npy", second, "-i", "steps/9.npy", status=2).out


@pytest.mark.parametrize("stream", ["steps.npy", "steps"])
def test_a_state_that_is_given_is_where_the_stream_starts(cli, stream):
    first, _ = recurrent_pair()
    steps = np.random.default_rng(0).random((3, 1, 4), np.float32)
    np.save("steps.npy", steps)
    folder("steps", steps)
    cli("run", first, "-i", f"x={stream}", "-i", "h=[[1, 1, 1, 1]]", "-o", "out.npy")
    outputs = np.load("out.npy")
    np.testing.assert_allclose(outputs, np.tanh(np.add([np.ones((1, 4)), *outputs[:-1]], steps)), atol=1e-5)


def test_a_first_state_does_not_hide_the_later_ones(cli):
    first, second = recurrent_pair()
    assert "step 2: at" in cli("compare", first, second, "-i", "h=[[0, 0, 0, 0]]", status=1).out
    zoo.save("sum.onnx", zoo.parse("(float[1] x, float[1] h) => (float[1] hn) { hn = Add(h, x) }"))
    config = tb.Config("sum.onnx", state={"hn": "h"})
    stream = tools.Inputs({"x": np.ones((3, 1), np.float32)}, shapes={"h": [1]})
    np.testing.assert_allclose(
        np.diff(tools.run_model(config, stream, generate=True).arrays["hn"].T), 1, 1e-6
    )


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_saved_outputs_that_hold_nothing_are_no_match(cli, value):
    np.save("map.npy", np.full((4, 4), value))
    assert "only NaN, zeros" in cli("compare", "map.npy", "map.npy", status=2).out


BRIGHT = "<float limit = {200}, float none = {-1}> { bright = Greater(x, limit) scaled = Mul(x, w)"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"(float[n] x) => (float[m] y) {BRIGHT} y = Compress(scaled, bright) }}", "'y' is empty"),
        (
            f"(float[n] x) => (float[m] y, float[n] z) {BRIGHT} y = Compress(x, bright) z = Neg(x) }}",
            "is empty",
        ),
        (f"(float[n] x) => (float[n] y) {BRIGHT} y = Cast<to = 1>(bright) }}", "zeros"),
        (
            "(float[64] x) => (float[64] y) <float p = {99}, float s = {1e-4}> {a = Pow(x,p) y = Mul(a,s)}",
            "specks",
        ),
        ("(float[n] x) => (float[n] y) { zero = Sub(x, x) y = Div(zero, zero) }", "only NaN"),
        ("(float[n] x) => (float[n] y) { zero = Sub(x, x) y = Exp(zero) }", "stay the same"),
    ],
)
def test_outputs_that_show_nothing_pass_no_check(cli, text, reason):
    models = pair(text)
    found = cli("compare", *models, "--json", status=2).json
    assert not found["match"]
    assert reason in found["inconclusive"]
    assert reason in cli("tune", models[0], "--seconds", 0.01, status=2).err
    assert not Path("a.tuned.toml").exists()


def test_a_detector_that_pads_its_results_is_checked_where_it_finds_something(cli, monkeypatch):
    models = pair(f"(float[64] x) => (float[64] y) {BRIGHT} y = Where(bright, scaled, none) }}")
    assert "varied inputs: at" in cli("compare", *models, status=1).out
    cli("compare", models[0], models[0])
    assert tuned_with(cli, monkeypatch, *models) == "inexact"


def test_one_input_with_a_finding_is_evidence(cli):
    models = pair(f"(float[n] x) => (float[m] y) {BRIGHT} y = Compress(scaled, bright) }}", 1, 1)
    cli("compare", *models, "-i", folder("in", [[1, 2], [3, 250]]))


def test_empty_saved_outputs_are_no_evidence_and_no_difference(cli):
    zoo.save("same.onnx", zoo.identity("float[n, 2]"))
    np.save("a.npy", np.ones((0, 2), np.float32))
    cli("run", "same.onnx", "-i", "a.npy", "-o", "y.json")
    assert "is empty" in cli("compare", "y.json", "same.onnx", "-i", "a.npy", status=2).out
    assert "is empty" in cli("compare", "a.npy", "a.npy", status=2).out


@pytest.mark.parametrize(("command", "figure"), [("bench", "speedup"), ("tune", "tuned_rate")])
@pytest.mark.parametrize("options", [["--shape", "x=1x4", "--shape", "x=9x4"], ["-i", "in"]])
def test_each_shape_gets_a_figure(cli, monkeypatch, command, figure, options):
    monkeypatch.setattr(search, "candidates", lambda *_, **__: [])
    folder("in", [np.full((rows, 4), rows) for rows in (1, 9, 1)])
    cases = cli(command, "model.onnx", *options, "--seconds", 0.02, "--json").json["cases"]
    assert [case["shapes"] for case in cases] == [{"x": [1, 4]}, {"x": [9, 4]}]
    assert all(case[figure] > 0 for case in cases)
    assert "x [9, 4]" in cli(command, "model.onnx", *options, "--seconds", 0.02).out


@pytest.mark.parametrize(("speeds", "wins"), [([2, 1], True), ([3, 0.8], False), ([1.01, 1.01], False)])
def test_a_gain_on_one_shape_does_not_pay_for_a_loss_on_another(speeds, wins):
    races = [contender.Race(speed, speed > 1.02, 1, speed) for speed in speeds]
    assert contender.overall(races).decisive is wins
