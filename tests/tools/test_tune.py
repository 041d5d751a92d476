"""The search's decisions. Races are scripted, so that no test depends on the machine's speed."""

import shutil

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.errors import ArgumentError
from tensorbind.tools import compare_outputs, tune_model
from tensorbind.tools.timing import Turn
from tensorbind.tools.tune import candidates, contender, search
from tests.support import external
from tests.tools import zoo

WIN = contender.Race(2.0, True, 1.0, 2.0)
LOSS = contender.Race(0.9, False, 1.0, 0.9)


@pytest.fixture
def dense(tmp_path):
    weights = np.random.default_rng(0).standard_normal((128, 128), np.float32)
    return zoo.save(tmp_path / "dense.onnx", zoo.linear(weights))


def let_win(monkeypatch, wins):
    monkeypatch.setattr(search, "machine_is_busy", lambda seconds: False)
    monkeypatch.setattr(search, "race", lambda old, new, *_: WIN if wins(old.config, new.config) else LOSS)


def another_model(old, new):
    return old.model != new.model


def verdicts(result):
    return {trial.name: trial.verdict for trial in result.trials}


def test_with_no_gain_the_default_is_written(dense, tmp_path, monkeypatch):
    let_win(monkeypatch, lambda old, new: False)
    result = tune_model(dense, tmp_path / "out.toml")
    assert tb.Config.from_file(tmp_path / "out.toml") == tb.Config(dense)
    assert (result.speedup, result.kept) == (1, [])


def test_a_gain_that_does_not_repeat_is_dropped(dense, tmp_path, monkeypatch):
    lucky = iter([True])
    let_win(monkeypatch, lambda old, new: next(lucky, False))
    result = tune_model(dense, tmp_path / "out.toml")
    assert (result.config, result.speedup, result.kept) == (tb.Config(dense), 1, [])
    assert any("final race" in (trial.reason or "") for trial in result.trials)


def test_gains_add_up_and_the_pool_is_stored(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "usable_cores", lambda: 6)
    wanted = {"optimization": "extended", "pool_size": 2, "threads": 3}

    def score(config):
        return sum(getattr(config, name) == value for name, value in wanted.items())

    let_win(monkeypatch, lambda old, new: score(new) > score(old))
    tune_model(dense, tmp_path / "out.yaml", goal="throughput")
    config = tb.Config.from_file(tmp_path / "out.yaml")
    assert config == tb.Config(dense, **wanted)
    with tb.PredictorPool(config) as pool:
        assert (len(pool), pool.threads()) == (2, 3)


def test_passes_are_turned_on_after_the_level_that_they_need(dense, tmp_path):
    config = tb.Config(dense, passes=False, optimization="basic")
    names = [each.name for each in candidates.candidates(config, tb.Place("cpu"), tmp_path, pooled=False)]
    assert names.index("optimization=all") < names.index("passes=auto")


def test_a_faster_candidate_with_other_results_is_never_kept(dense, tmp_path, monkeypatch):
    wrong = zoo.save(tmp_path / "wrong.onnx", zoo.linear(np.ones((128, 128), np.float32)))
    planned = [
        candidates.Candidate("wrong", lambda config: config.replace(model=wrong)),
        candidates.Candidate("broken", lambda config: config.replace(model=b"not a model")),
    ]
    monkeypatch.setattr(search, "candidates", lambda *_, **__: planned)
    let_win(monkeypatch, lambda old, new: True)
    result = tune_model(dense, tmp_path / "out.toml")
    assert verdicts(result) == {"wrong": "inexact", "broken": "failed"}
    assert result.config == tb.Config(dense)


@pytest.mark.parametrize(("tolerance", "verdict"), [(None, "needs tolerance"), (1e-3, "inexact")])
def test_int8_needs_a_tolerance_that_covers_its_error(dense, tmp_path, monkeypatch, tolerance, verdict):
    let_win(monkeypatch, another_model)
    result = tune_model(dense, tmp_path / "out.toml", tolerance=tolerance)
    assert verdicts(result)["int8 weights"] == verdict
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense.onnx", "out.toml"]


def test_a_changed_model_lies_beside_its_config_and_spares_the_original(dense, tmp_path, monkeypatch, capfd):
    original = dense.read_bytes()
    let_win(monkeypatch, another_model)
    result = tune_model(dense, tmp_path / "dense.toml", tolerance=0.1)
    assert result.kept == ["int8 weights"]
    assert dense.read_bytes() == original
    assert capfd.readouterr() == ("", "")
    (tmp_path / "moved").mkdir()
    for path in (result.written, result.config.model):
        shutil.move(path, tmp_path / "moved")
    [output] = compare_outputs(dense, tmp_path / "moved/dense.toml").outputs
    assert 0.999 < output.cosine < 1


def test_int8_reaches_a_model_with_external_weights_and_chosen_outputs(tmp_path, monkeypatch):
    model = zoo.parse(
        "(float[1, 128] x) => (float[1, 128] y, float[1, 128] z) { y = MatMul(x, w) z = Neg(y) }",
        w=np.random.default_rng(0).standard_normal((128, 128), np.float32),
    )
    path = zoo.save(tmp_path / "dense.onnx", model, save_as_external_data=True, location="dense.data")
    let_win(monkeypatch, another_model)
    result = tune_model(tb.Config(path, outputs=["z"]), tmp_path / "fast/dense.toml", tolerance=0.1)
    assert result.kept == ["int8 weights"]
    (tmp_path / "dense.data").unlink()
    assert tb.create_predictor(result.written).get_output_names() == ["z"]


def test_last_bit_noise_in_an_output_near_zero_is_no_error(tmp_path, monkeypatch):
    text = "(float[1, 4] x) => (float[1, 2] y, float[1, 4] z) { y = MatMul(x, w) z = Neg(x) }"
    faint, other = (zoo.parse(text, w=zoo.WEIGHTS * np.float32(scale)) for scale in (1e-8, 1.01e-8))
    planned = [
        candidates.Candidate(name, lambda config: config.replace(model=other), lossy)
        for name, lossy in (("lossy", True), ("exact", False))
    ]
    monkeypatch.setattr(search, "candidates", lambda *_, **__: planned)
    let_win(monkeypatch, another_model)
    result = tune_model(tb.Config(faint), tmp_path / "out.toml", tolerance=1e-3)
    assert verdicts(result) == {"lossy": "inexact", "exact": "kept"}


def test_a_model_in_bytes_is_written_out(tmp_path, monkeypatch):
    let_win(monkeypatch, lambda old, new: False)
    result = tune_model(tb.Config(zoo.linear()), tmp_path / "out.json", {"x": zoo.X})
    assert tb.Config.from_file(result.written).model.read_bytes() == zoo.linear().SerializeToString()


def test_cuda_graphs_are_tried_on_a_gpu(dense, tmp_path, monkeypatch, cuda_device):
    let_win(monkeypatch, lambda old, new: bool(new.cuda_graphs) > bool(old.cuda_graphs))
    result = tune_model(tb.Config(dense, device=cuda_device), tmp_path / "out.toml")
    assert result.kept == ["cuda_graphs=auto"]
    assert "cuda.float16=True" in verdicts(result)


def test_a_random_model_cannot_be_checked(tmp_path):
    model = zoo.parse("(float[64] x) => (float[64] y) { y = RandomUniformLike(x) }")
    with pytest.raises(ArgumentError, match="different outputs for the same input"):
        tune_model(tb.Config(model), tmp_path / "out.toml")


@pytest.mark.parametrize(
    ("speeds", "decisive"),
    [
        ([1.1] * 9, True),
        ([1.1] * 8 + [0.5], True),
        ([3] * 6 + [0.9] * 3, False),
        ([1.1] * 7 + [0.9] * 2, True),
        ([1.01] * 9, False),
    ],
)
def test_a_race_is_won_by_a_margin_in_nearly_every_round(monkeypatch, speeds, decisive):
    rounds = [[Turn(np.ones(1), 1), Turn(np.ones(1), 1 / speed)] for speed in speeds]
    monkeypatch.setattr(contender, "in_turns", lambda *_: rounds)
    with contender.Contender(tb.Config(zoo.linear()), pooled=False) as side:
        assert contender.race(side, side, search.Sample({"x": zoo.X}, {}), 0.001).decisive is decisive


@pytest.mark.parametrize(
    ("before", "after", "error"),
    [
        ([1e-6, 2e-6], [1e-6, 3e-6], 0.5),
        ([0.0], [0.0], 0),
        ([0.0], [1e-9], np.inf),
        ([np.nan, 4], [np.nan, 5], 0.25),
        ([1.0], [np.nan], np.inf),
        ([1000], [1001], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_the_error_is_a_share_of_the_largest_value(before, after, error):
    assert contender.error_between([{"y": np.array(before)}], [{"y": np.array(after)}]) == pytest.approx(
        error
    )


def test_a_saved_model_is_whole_and_private_and_replaces_no_other_file(tmp_path, monkeypatch):
    let_win(monkeypatch, lambda old, new: False)
    data = external.save(tmp_path / "old", 4).read_bytes()
    config, feed = tb.Config(data, external_data_dir=tmp_path / "old"), {"x": np.zeros(external.SIZE, "f")}
    first = tune_model(config, tmp_path / "out.toml", feed).config.model
    first.write_bytes(b"the user's")
    second = tune_model(config, tmp_path / "out.toml", feed).config.model
    shutil.rmtree(tmp_path / "old")
    assert (first.read_bytes(), second.stat().st_mode & 0o777) == (b"the user's", 0o600)
    assert external.added(tb.create_predictor(tmp_path / "out.toml")) == 4
