import pytest

import tensorbind as tb
from models import public
from tensorbind import tools
from tensorbind.tools.tune import contender, search

pytestmark = pytest.mark.slow


def test_the_suggested_settings_are_those_of_the_examples():
    ragged = {"inputs": ["input_ids"], "mask": "attention_mask", "fill": {"token_type_ids": 0}}
    assert tools.inspect_model(public.minilm()).suggested == {"ragged": ragged}
    assert tools.inspect_model(public.silero_vad()).suggested == {"state": {"stateN": "state"}}
    assert tools.inspect_model(public.ppocr_detector()).suggested == {}


def test_quantised_nodes_are_expected_on_the_cpu():
    cuda = tools.inspect_model(tb.Config(public.minilm_quantized(), device="cuda:999")).cuda
    assert "DynamicQuantizeLinear" in cuda.graphs_reason


@pytest.mark.parametrize(
    "model", [public.minilm, public.ppocr_detector, public.ppocr_recognizer, public.silero_vad]
)
def test_a_model_is_timed_with_nothing_said_about_its_inputs(model):
    result = tools.bench_model(model(), seconds=0.1, profile=True)
    assert result.session_run.calls >= 10
    assert {"Conv", "FusedConv", "MatMul"} & {one.operator for one in result.operators}


@pytest.mark.parametrize(
    ("model", "tolerance", "kept"),
    [(public.ppocr_detector, None, "passes=False"), (public.minilm, 0.15, "int8 weights")],
)
def test_a_changed_model_passes_the_check_of_results(model, tolerance, kept, tmp_path, monkeypatch):
    def race(holder, challenger, *_):
        old, new = holder.config, challenger.config
        return contender.Race(2.0, (old.model, old.passes) != (new.model, new.passes), 1.0, 2.0)

    monkeypatch.setattr(search, "race", race)
    result = tools.tune_model(model(), tmp_path / "tuned.toml", tolerance=tolerance)
    assert kept in result.kept
    [output] = tools.compare_outputs(model(), result.written, tools.Inputs(seed=7)).outputs
    assert output.match if tolerance is None else output.cosine > 0.97
