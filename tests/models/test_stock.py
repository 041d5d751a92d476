import pytest

from models import stock
from tests.models.sessions import cpu_session

# The first use builds an environment and downloads the weights.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SINGLE = ["model"]
SPLIT = ["decoder_model", "decoder_model_merged", "decoder_with_past_model", "encoder_model"]
GENERATING = ["config", "generation_config", "tokenizer"]


@pytest.mark.parametrize(
    ("export", "models", "settings"),
    [
        (stock.cross_encoder, SINGLE, ["config", "tokenizer"]),
        (stock.distilgpt2, SINGLE, GENERATING),
        (stock.smollm2, SINGLE, GENERATING),
        (stock.t5_small, SPLIT, GENERATING),
        (stock.whisper_tiny, SPLIT, [*GENERATING, "preprocessor_config"]),
        (stock.resnet50, SINGLE, ["config", "preprocessor_config"]),
        (stock.vit, SINGLE, ["config", "preprocessor_config"]),
        (stock.yolov8n, SINGLE, []),
    ],
)
def test_an_export_is_complete_and_loads(export, models, settings):
    folder = export()
    assert {path.stem for path in folder.glob("*.json")} >= set(settings)
    for name in models:
        assert cpu_session(folder / f"{name}.onnx").get_outputs()


def test_a_snippet_runs_beside_transformers_and_gives_its_last_line():
    code = "import json, sys, transformers; print('chatter'); print(json.dumps(sys.argv[1:]))"
    assert stock.ask_transformers(code, "a b") == ["a b"]
