import io
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorbind import tools
from tests.support import external
from tests.tools import zoo


def load(path):
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def test_it_saves_the_outputs_by_name(cli, device):
    np.save("a.npy", zoo.X)
    result = cli("run", "model.onnx", "--input", "x=a.npy", "--output", "out.npz", "--device", device)
    assert_array_equal(load("out.npz")["y"], zoo.Y, strict=True)
    assert "Wrote out.npz" in result.out


def test_json_holds_statistics_and_small_values(cli):
    np.save("a.npy", zoo.X)
    [output] = cli("run", "model.onnx", "-i", "a.npy", "--json").json["outputs"]
    assert (output["name"], output["dtype"], output["shape"]) == ("y", "float32", [2, 2])
    assert (output["values"], output["min"], output["mean"]) == (zoo.Y.tolist(), zoo.Y.min(), zoo.Y.mean())


def test_nan_is_counted_and_the_json_stays_valid(cli):
    arguments = "run", "model.onnx", "-i", "x=[[NaN, 1, 2, 3]]"
    [output] = cli(*arguments, "--json").json["outputs"]
    assert (output["values"], output["not_finite"], output["max"]) == ([["NaN", "NaN"]], 2, None)
    assert "NaN or infinity in 2 places" in cli(*arguments).out


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".json", ".csv", ".NPY"])
def test_what_it_writes_it_reads_back_exactly(cli, suffix):
    zoo.save("same.onnx", zoo.identity("float[n, 3]"))
    values = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    np.save("a.npy", values)
    cli("run", "same.onnx", "-i", "a.npy", "-o", f"new/first{suffix}")
    cli("run", "same.onnx", "-i", f"new/first{suffix}", "-o", "second.npy")
    assert_array_equal(np.load("second.npy"), values, strict=True)


def test_a_config_file_stands_for_the_model(cli):
    Path("sub").mkdir()
    Path("sub/model.toml").write_text('model = "../model.onnx"\nthreads = 1\n')
    assert cli("run", "sub/model.toml", "-i", "[[1,0,0,0]]", "--json").json["outputs"][0]["values"] == [
        [0, 1]
    ]


@pytest.mark.parametrize("form", ["npy", "json", "csv"])
def test_a_dash_reads_standard_input(cli, form):
    np.save(binary := io.BytesIO(), zoo.X)
    text = {"json": json.dumps(zoo.X.tolist()), "csv": "1.5,-2,3,.25\n4,5,6.125,7\n"}
    result = cli("run", "model.onnx", "-i", "x=-", "--json", stdin=text.get(form, binary.getvalue()))
    assert result.json["outputs"][0]["values"] == zoo.Y.tolist()


def test_one_file_can_hold_every_input_and_only_picks_outputs(cli):
    zoo.save("two.onnx", zoo.sum_and_difference())
    np.savez_compressed("both.npz", b=[1.0, 2], a=[5.0, 7])
    assert "--only" in cli("run", "two.onnx", "-i", "both.npz", "-o", "out.npy", status=2).err
    cli("run", "two.onnx", "-i", "both.npz", "-o", "out.npy", "--only", "gap")
    assert np.load("out.npy").tolist() == [4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No data for 'x' (float32 [batch, 4]). Give it with --input x=FILE."),
        (["-i", "X=a.npy"], "Did you mean 'x'?"),
        (["-i", "x=absent.npy"], "absent.npy: No such file"),
        (["-i", "x=."], "which this command reads"),
        (["-i", "x="], "names no file"),
        (["-i", "a.npy", "-i", "x=a.npy"], "given twice"),
        (["-i", "x=[[1, 2, 3]]"], "axis 1 has size 4, not 3"),
        (["-i", "x=[[1, 2, 3, 4], [1]]"], "not rectangular"),
        (["-i", "x=[1, 2"], "not valid JSON"),
        (["-i", "x=[[1, 2, null, 4]]"], "takes an array of numbers"),
        (["-i", "a.npy", "--shape", "x=3x4"], "has 8 values"),
        (["-i", "a.npy", "--shape", "x=-1x4"], "whole numbers"),
        (["-i", "a.npy", "--only", "z"], "no output 'z'"),
        (["-i", "a.npy", "--lod", "x=0,5"], "5"),
        (["-i", "a.npy", "--threads", "0"], "threads"),
        (["-i", "a.npy", "--device", "tpu"], "'tpu'"),
        (["-i", "a.npy", "-o", "out.pkl"], "ends in .npz"),
        (["-i", "a.npy", "-o", "a.npy/out.npz"], "a.npy"),
        (["--random", "--shape", "99999999999x4"], "over the limit"),
    ],
)
def test_a_mistake_is_named_and_the_old_output_stays(cli, arguments, message):
    np.save("a.npy", zoo.X)
    Path("out.npz").write_text("earlier")
    assert message in cli("run", "model.onnx", "-o", "out.npz", *arguments, status=2).err
    assert Path("out.npz").read_text() == "earlier"


@pytest.mark.parametrize("name", ["a=b", "input:0", "/encoder/x", "file"])
def test_names_and_paths_may_hold_any_character(cli, name):
    model = zoo.renamed(zoo.linear(), name)
    model.graph.output[0].name = model.graph.node[0].output[0] = "allow_pickle"
    zoo.save("odd.onnx", model)
    np.save("lr=0.1 é.npy", zoo.X)
    for argument in (f"{name}=lr=0.1 é.npy", "lr=0.1 é.npy"):
        cli("run", "odd.onnx", "-i", argument, "-o", "out.npz")
        assert_array_equal(load("out.npz")["allow_pickle"], zoo.Y)


def test_strings_are_saved_without_pickle(cli):
    zoo.save("text.onnx", zoo.identity("string[n]"))
    Path("lines.txt").write_bytes("\ufeffone, two\r\nzwölf\r\n".encode())
    cli("run", "text.onnx", "-i", "lines.txt", "-o", "out.npz")
    assert load("out.npz")["y"].tolist() == ["one, two", "zwölf"]


def test_bfloat16_is_read_from_its_bytes_and_saved_as_float32(cli):
    zoo.save("half.onnx", zoo.identity("bfloat16[n]"))
    np.save("a.npy", np.array([1.5, -3e38], ml_dtypes.bfloat16))
    cli("run", "half.onnx", "-i", "a.npy", "-o", "out.npy")
    assert_array_equal(
        np.load("out.npy"), np.array([1.5, -3e38], ml_dtypes.bfloat16).astype("f"), strict=True
    )


def test_maps_and_sequences_are_saved_as_arrays(cli):
    zoo.save("maps.onnx", zoo.classifier())
    cli("run", "maps.onnx", "-i", "[[0.25, 0.75]]", "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == {
        "scores.keys": [3, 7],
        "scores.values": [[0.25, 0.75]],
    }
    zoo.save("lists.onnx", zoo.identity("seq(float[n])"))
    cli("run", "lists.onnx", "-i", "[[1, 2], [3]]", "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == {"y.0": [1, 2], "y.1": [3]}


@pytest.mark.parametrize(
    "arguments", [["-i", "[[1, 2], [3, 4, 5]]"], ["-i", "[1, 2, 3, 4, 5]", "--lod", "input_ids=0,2,5"]]
)
def test_a_ragged_config_takes_sequences_and_saves_their_offsets(cli, arguments):
    zoo.save("encoder.onnx", zoo.encoder())
    ragged = {"inputs": ["input_ids"], "mask": "attention_mask", "fill": {"token_type_ids": 0}}
    Path("encoder.json").write_text(json.dumps({"model": "encoder.onnx", "ragged": ragged}))
    cli("run", "encoder.json", *arguments, "-o", "out.json")
    saved = json.loads(Path("out.json").read_text())
    assert saved == {"hidden": [1.5, 2.5, 3.5, 4.5, 5.5], "hidden.lod0": [0, 2, 5]}


@pytest.mark.parametrize(
    "arguments",
    [
        ["model.onnx", "-i", "a=1.npy", "-o", "a=1.npy"],
        ["model.onnx", "-i", "x=a=1.npy", "-o", "./a=1.npy"],
        ["model.onnx", "-i", "x=link.npy", "-o", "a=1.npy"],
        ["config.json", "-i", "link.npy", "-o", "config.json"],
    ],
)
def test_it_never_replaces_a_file_that_it_reads(cli, arguments):
    np.save("a=1.npy", zoo.X)
    Path("link.npy").symlink_to("a=1.npy")
    Path("config.json").write_text('{"model": "model.onnx"}')
    before = Path(arguments[-1]).read_bytes()
    assert "which this command reads" in cli("run", *arguments, status=2).err
    assert Path(arguments[-1]).read_bytes() == before


def test_from_python_the_output_may_be_a_string(cli):
    assert tools.run_model("model.onnx", {"x": zoo.X}, output="y.npy").written == Path("y.npy")
    assert_array_equal(np.load("y.npy"), zoo.Y)


def test_a_json_file_is_strict_json_and_reads_back(cli):
    zoo.save("same.onnx", zoo.identity("float[n]"))
    values = np.float32([np.nan, np.inf, -np.inf, 0.5])
    np.save("a.npy", values)
    cli("run", "same.onnx", "-i", "a.npy", "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == {"y": ["NaN", "Infinity", "-Infinity", 0.5]}
    cli("compare", "a.npy", "out.json")
    cli("run", "same.onnx", "-i", "out.json", "-o", "again.npy")
    assert_array_equal(np.load("again.npy"), values)


def test_what_a_library_prints_stays_out_of_the_json(cli, monkeypatch):
    run_model = tools.run_model

    def talkative(*arguments, **options):
        print("EP Error")
        return run_model(*arguments, **options)

    monkeypatch.setattr(tools, "run_model", talkative)
    result = cli("run", "model.onnx", "--random", "--json")
    assert (result.json["generated"], result.err) == (["x"], "EP Error\n")


def test_the_output_never_replaces_the_models_weights(cli, tmp_path):
    path = external.save(tmp_path / "kept", 1, location="w.npy")
    assert "would replace" in cli("run", path, "--random", "--output", "kept/w.npy", status=2).err
