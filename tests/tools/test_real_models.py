from pathlib import Path

import pytest
from PIL import Image

import tensorbind as tb
from models import public
from scripts.benchmarks.workloads import text_frame
from tensorbind import tools
from tensorbind.tools.tune import contender, search
from tests.frames.test_formats import IMAGENET, by_numpy

pytestmark = pytest.mark.slow


def test_the_suggested_settings_of_real_models():
    ragged = {"inputs": ["input_ids", "token_type_ids"], "mask": "attention_mask"}
    assert tools.inspect_model(public.minilm()).suggested == {"ragged": ragged}
    assert tools.inspect_model(public.silero_vad()).suggested == {"state": "auto"}
    assert tools.inspect_model(public.ppocr_detector()).suggested == {}


def test_quantised_nodes_are_expected_on_the_cpu():
    cuda = tools.inspect_model(tb.Config(public.minilm_quantized(), device="cuda:999")).cuda
    assert "DynamicQuantizeLinear" in cuda.graphs_reason


@pytest.mark.parametrize(
    "model", [public.minilm, public.ppocr_detector, public.ppocr_recognizer, public.silero_vad]
)
def test_a_model_is_timed_on_generated_inputs(model):
    result = tools.bench_model(
        model(), {"sr": 16000} if model is public.silero_vad else None, seconds=0.1, profile=True
    )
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
    inputs = None if tolerance else {"x": by_numpy(text_frame(320, 320)[None])}
    result = tools.tune_model(model(), tmp_path / "tuned.toml", inputs, tolerance=tolerance)
    assert kept in result.kept
    [output] = tools.compare_outputs(
        model(), result.written, inputs or tools.Inputs(seed=7), atol=1e-3
    ).outputs
    assert output.match if tolerance is None else output.cosine > 0.97


def test_a_detector_is_compared_on_pictures_and_not_on_noise(tmp_path):
    camera = IMAGENET | {"resize": (320, 320), "letterbox": True}
    config = tb.Config(public.ppocr_detector(), inputs={"x": camera})
    for name, size in ("a.png", (200, 300)), ("b.jpg", (400, 400)):
        Image.fromarray(text_frame(*size)).save(tmp_path / name)
    pictures = tools.Inputs(files=[str(tmp_path)])
    result = tools.compare_outputs(config, config.replace(passes=False), pictures, atol=1e-3)
    assert (result.match, result.samples) == (True, 2)
    assert tools.compare_outputs(public.ppocr_detector(), public.ppocr_detector()).inconclusive


def test_a_recording_streams_through_a_voice_model():
    config = tb.Config(public.silero_vad(), state={"stateN": "state"})
    with pytest.raises(tb.NotReadyError, match="'sr'"):
        tools.bench_model(config)
    speech = Path(__file__).parents[2] / "examples/data/speech.flac"
    inputs = tools.Inputs({"sr": 16000}, [f"input={speech}"], {"input": [1, 512]})
    result = tools.compare_outputs(config, config.replace(optimization="none"), inputs, atol=1e-4)
    assert result.match
    assert result.samples > 50
