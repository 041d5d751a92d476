"""The examples that generate, on stock exports, held to transformers on the published weights."""

import io
import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import tensorbind as tb
from examples import chat, transcription, translation
from examples.voice_detection import SAMPLE, read_chunks
from models import stock
from tensorbind.generation import Generator
from tests.models.sessions import DecodingLoop, cpu_session

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

QUESTIONS = ["What is the capital of France? Answer briefly.", "And of Germany?"]
SENTENCES = ["The house is wonderful.", "Where is the station?", "I would like two cups of tea, please."]
_ASK = """
import json, sys
import numpy as np, torch, transformers as hf

questions, sentences, smollm2, t5, whisper = json.loads(sys.argv[1])
def load(kind, source):
    return kind.from_pretrained(source[0], revision=source[1])

model, words = load(hf.AutoModelForCausalLM, smollm2), load(hf.AutoTokenizer, smollm2)
messages, found = [], {}
for question in questions:
    messages.append({"role": "user", "content": question})
    ids = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = model.float().generate(ids, max_new_tokens=256)[0, ids.shape[1]:].tolist()
    messages.append({"role": "assistant", "content": words.decode(reply, skip_special_tokens=True)})
    found.setdefault("chat", []).append([ids[0].tolist(), reply, messages[-1]["content"]])

model, words = load(hf.AutoModelForSeq2SeqLM, t5), load(hf.AutoTokenizer, t5)
for sentence in sentences:
    ids = words(f"translate English to German: {sentence}", return_tensors="pt").input_ids
    greedy, beams = (model.generate(ids, max_new_tokens=256, num_beams=n)[0, 1:].tolist() for n in (1, 4))
    found.setdefault("t5", []).append([ids[0].tolist(), greedy, beams])

model, processor = load(hf.WhisperForConditionalGeneration, whisper), load(hf.WhisperProcessor, whisper)
features = processor(np.load(sys.argv[2]), sampling_rate=16000, return_tensors="pt").input_features
np.save(sys.argv[2], features[0].numpy())
found["whisper"] = [model.generate(features, **each)[0].tolist() for each in ({}, {"language": "de"})]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    file = tmp_path_factory.mktemp("whisper") / "sound.npy"
    np.save(file, np.concatenate(list(read_chunks(SAMPLE))))
    asked = json.dumps([QUESTIONS, SENTENCES, stock.SMOLLM2, stock.T5_SMALL, stock.WHISPER_TINY])
    return stock.ask_transformers(_ASK, asked, file) | {"features": np.load(file)}


def test_chat(expected, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(QUESTIONS)))
    chat.main([])
    assert capsys.readouterr().out == "".join(f"{text}\n" for *_, text in expected["chat"])


@pytest.mark.parametrize("export", [stock.smollm2, stock.smollm2_by_genai])
def test_smollm2s_greedy_tokens(expected, export):
    prompts, replies, _ = zip(*expected["chat"], strict=True)
    with Generator(export()) as generator:
        assert generator.generate(prompts) == list(replies)
        assert generator._streams.batching_obstacle() is None
        assert generator._streams._plan.in_place


def test_onnxruntime_genais_export_takes_uneven_chunks_as_it_is():
    path, texts = stock.smollm2_by_genai() / "model.onnx", ([1, 2, 3, 4, 5, 6, 7, 8], [9, 10, 11, 12, 13, 14])
    streams, plain = tb.Streams(tb.Config(path, state="auto")), cpu_session(path)
    rows = [streams.open() for _ in texts]
    for part in slice(-4), slice(-4, -1), slice(-1, None):
        results = streams.step({s: {"input_ids": [text[part]]} for s, text in zip(rows, texts, strict=True)})
    for stream, text in zip(rows, texts, strict=True):
        alone = DecodingLoop(plain).step([text])[0, -1]
        np.testing.assert_allclose(results[stream]["logits"][0, -1], alone, atol=1e-4, rtol=1e-5)


def test_translation(expected, capsys):
    prompts, greedy, beams = map(list, zip(*expected["t5"], strict=True))
    with Generator(stock.t5_small()) as generator:
        assert generator.generate(prompts) == greedy
        assert generator.generate(prompts, num_beams=4) == beams
        assert generator._streams.batching_obstacle() is None
    translation.main(SENTENCES)
    tokenizer = Tokenizer.from_file(str(stock.t5_small() / "tokenizer.json"))
    assert capsys.readouterr().out.splitlines() == tokenizer.decode_batch(beams)


def test_transcription(expected, capsys):
    (found, german), features, end = expected["whisper"], expected["features"], 50257
    with Generator(stock.whisper_tiny()) as generator:
        assert generator.generate([features, features]) == [[*found, end]] * 2
        assert generator.generate(features, language="de", max_new_tokens=8) == [*german, end][:8]
        with pytest.raises(tb.ArgumentError, match="no language 'english'"):
            generator.generate(features, language="english")
    transcription.main([])
    tokenizer = Tokenizer.from_file(str(stock.whisper_tiny() / "tokenizer.json"))
    assert capsys.readouterr().out == tokenizer.decode(found).strip() + "\n"
