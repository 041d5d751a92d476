"""The commands on a Config with state="auto"."""

from pathlib import Path

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.tools.tune import search
from tests.state.models import MERGED, RECURRENT
from tests.support import decoders
from tests.tools import zoo

MODELS = {
    "cache": zoo.language_model().SerializeToString(),
    "merged": MERGED,
    "recurrent": RECURRENT,
    "only state": zoo.recurrent(1).SerializeToString(),
}


def saved(name, model, state="auto"):
    Path(f"{name}.onnx").write_bytes(model)
    tb.Config(f"{name}.onnx", state=state).to_file(f"{name}.toml")
    return f"{name}.toml"


@pytest.mark.parametrize("kind", MODELS)
def test_every_command_works_with_nothing_given(cli, kind, monkeypatch):
    config = saved("a", MODELS[kind])
    assert len(cli("run", config, "--random", "--json").json["outputs"]) == 1
    assert cli("bench", config, "--seconds", 0.02, "--profile", "--json").json["session_run"]["calls"] >= 10
    for sides in (config, config), (config, "a.onnx"), ("a.onnx", config):
        assert cli("compare", *sides, "--json").json["samples"] == 16
    monkeypatch.setattr(search, "race", lambda *_: search.Race(1.0, False, 1.0, 1.0))
    found = cli("tune", config, "--seconds", 0.01, "--json").json
    assert {trial["verdict"] for trial in found["trials"]} <= {"no gain", "skipped"}
    assert (found["samples"], found["config"]["state"]) == (16, "auto")


@pytest.mark.parametrize("state", ["auto", {"present_key": "past_key"}, None])
@pytest.mark.parametrize("options", [[], ["-i", "input_ids=[[1, 2, 3], [4, 5, 6]]"]])
def test_a_difference_in_later_steps_is_found_however_the_other_keeps_its_state(cli, state, options):
    config = saved("a", MODELS["cache"])
    cli("compare", saved("same", MODELS["cache"], state), config, *options)
    other = saved("b", zoo.language_model(scale=2).SerializeToString(), state)
    assert "step 2: at" in cli("compare", config, other, *options, status=1).out


def test_the_plain_model_gets_pairs_fed_back_for_a_whole_batch(cli):
    config = saved("a", RECURRENT, {"q": {"input": "p", "shape": [1, 3, 4], "fill": 0.5}})
    assert cli("compare", "a.onnx", config, "--shape", "x=2x3x3", "--json").json["samples"] == 16


def test_a_stream_gives_the_encoders_output_once(cli):
    config = saved("a", MERGED)
    np.save("tokens.npy", np.ones((3, 1, 1, 1, 1), np.float32))
    assert "No data for 'encoded'" in cli("run", config, "-i", "token=tokens.npy", status=2).err
    cli("run", config, "-i", "token=tokens.npy", "-i", "encoded=[[[[1], [2]]]]", "-o", "out.npy")
    assert np.load("out.npy").ravel().tolist() == [7, 8, 9]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--portable", "--no-portable"])
def test_a_file_never_gets_the_cache_in_place(cli, option):
    model = decoders.export("llama", Path("llama.onnx"))
    config = tb.Config(model, state="auto", outputs={"logits": "last"})
    config.to_file("llama.toml")
    with tb.create_predictor(config) as predictor:
        assert "append_cache_in_place" in predictor.applied_passes().applied
    cli("optimize", "llama.toml", "-o", "out.onnx", option)
    assert b"GroupQueryAttention" not in Path("out.onnx").read_bytes()
    cli("compare", "llama.toml", "out.onnx", "--atol", 1e-4)
