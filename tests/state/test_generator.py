"""Generator, held to transformers' generate on the model that was exported."""

import json
import shutil

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.generation import Generator
from tensorbind.generation.choosing import sampled
from tensorbind.generation.settings import Settings
from tests.state.models import alone
from tests.support import decoders

PROMPTS = [[5, 6, 7], [9], list(range(40, 60)), [3, 1, 3]]


@pytest.fixture(scope="module")
def generator(exported):
    with Generator(exported("llama"), threads=1) as made:
        yield made


@pytest.fixture(scope="module")
def by_transformers():
    import torch

    model = decoders.build("llama")

    def generate(prompt, **settings):
        ids = torch.tensor([prompt])
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings)
        return tokens[0, len(prompt) :].tolist()

    return generate


STOPS = {"eos_token_id": list(range(20, 26))}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        STOPS,
        STOPS | {"min_new_tokens": 9, "forced_eos_token_id": 20},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "suppress_tokens": list(range(3, 100)), "max_new_tokens": 6},
        {"begin_suppress_tokens": list(range(90))},
        {
            "suppress_tokens": list(range(4, 100)),
            "bad_words_ids": [[0], [1, 1], [2, 2], [3, 1, 3, 3], [7, 2]],
        },
        {"num_beams": 3},
        {"num_beams": 3, "suppress_tokens": list(range(50, 100)), "renormalize_logits": True},
        STOPS | {"num_beams": 4},
        STOPS | {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0},
        STOPS | {"num_beams": 2, "early_stopping": "never", "repetition_penalty": 1.3},
        STOPS | {"num_beams": 3, "length_penalty": 0.0, "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_tokens_equal_those_of_transformers(generator, by_transformers, settings):
    settings = {"max_new_tokens": 12} | settings
    expected = [by_transformers(prompt, **settings) for prompt in PROMPTS]
    assert generator.generate(PROMPTS, **settings) == expected
    assert generator.generate(np.array(PROMPTS[0]), **settings) == expected[0]
    assert list(generator.stream(PROMPTS[2], **settings)) == expected[2]
    assert len(generator._streams) == 0


def test_it_generates_on_any_device(exported, by_transformers, device):
    with Generator(tb.Config(exported("llama"), device=device, cuda={"tf32": False})) as generator:
        for settings in {"max_new_tokens": 8}, {"max_new_tokens": 5, "num_beams": 2}:
            assert generator.generate(PROMPTS[:2], **settings) == [
                by_transformers(p, **settings) for p in PROMPTS[:2]
            ]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.5), (6, 0.7)])
def test_sampling_draws_from_the_distribution_that_transformers_gives(exported, top_k, top_p):
    import torch
    import transformers

    logits = alone(exported("llama"), [5])
    scores = transformers.TopKLogitsWarper(top_k or 100)(None, torch.tensor(logits / 0.5))
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    settings, random = Settings(temperature=0.5, top_k=top_k, top_p=top_p), np.random.default_rng(0)
    shares = np.bincount([sampled(logits[0], settings, random) for _ in range(3000)], minlength=100) / 3000
    assert expected[shares > 0].all()
    np.testing.assert_allclose(shares, expected, atol=0.03)


def test_a_seed_gives_each_prompt_the_tokens_that_it_gets_alone(generator):
    settings = {"temperature": 1.0, "max_new_tokens": 10}
    together = generator.generate(PROMPTS, seed=1, **settings)
    assert together == [generator.generate(prompt, seed=1, **settings) for prompt in PROMPTS]
    assert together != generator.generate(PROMPTS, seed=2, **settings)
    assert generator.generate([5], temperature=0, max_length=6) == generator.generate([5], max_new_tokens=5)


def test_streaming_runs_only_as_far_as_it_is_read(generator):
    before, tokens = generator._streams.stats()["runs"], generator.stream([5, 6])
    next(tokens), next(tokens)
    assert generator._streams.stats()["runs"] == before + 2
    tokens.close()
    assert len(generator._streams) == 0


def test_a_conversation_keeps_its_cache_as_far_as_it_matches(generator, by_transformers, monkeypatch):
    chat, taken, step = generator.conversation(), [], generator._streams.step
    monkeypatch.setattr(generator._streams, "step", lambda inputs: taken.append(inputs) or step(inputs))

    def turn(more, new, **settings):
        expected = by_transformers([*chat.tokens, *more], max_new_tokens=4, **settings)
        taken.clear()
        assert chat.generate(more, max_new_tokens=4, **settings) == expected
        assert [each["input_ids"].size for each in taken[0].values()] == [new]

    turn([1, 2, 3], 3)
    turn([4, 5], 3)
    turn([], 1, num_beams=2)
    turn([6], 5)
    chat.tokens[5:] = [99, 98]
    turn([], 2)
    unfinished = chat.stream([7])
    next(unfinished)
    turn([8], 2)
    next(unfinished)
    before = list(chat.tokens)
    with pytest.raises(tb.RunError):
        chat.generate([1000])
    assert chat.tokens == before
    turn([9], 2)


def test_the_exports_settings_are_the_defaults(exported, by_transformers, tmp_path):
    (tmp_path / "onnx").mkdir()
    shutil.copy(exported("llama"), tmp_path / "onnx")
    stated, file = STOPS | {"max_length": 9, "num_beams": 2}, tmp_path / "generation_config.json"
    file.write_text(json.dumps(stated | {"transformers_version": "4", "top_k": None}), "utf-8-sig")
    assert Generator(tmp_path).generate([5, 6]) == by_transformers([5, 6], **stated)
    tb.Config(tmp_path / "onnx" / "model.onnx").to_file(tmp_path / "own.toml")
    assert Generator(tmp_path / "own.toml").generate([5, 6]) == by_transformers([5, 6], **stated)
    for text, problem in ('{"typical_p": 0.5}', "sets typical_p"), ("[1", "cannot be read"):
        file.write_text(text)
        with pytest.raises(tb.ConfigError, match=problem):
            Generator(tmp_path)
    assert len(Generator(tmp_path, generation_config={"max_new_tokens": 3}).generate([1])) == 3
    with pytest.raises(tb.ModelNotFoundError, match="with-past"):
        Generator(tmp_path.parent)


@pytest.mark.parametrize(
    ("prompt", "settings", "problem"),
    [
        *((prompt, {}, "token ids") for prompt in ("text", [], [1.5], [-1], [[1], []], 5, None)),
        ([1], {"top_p": 2}, "'top_p' cannot be 2"),
        ([1], {"temperature": float("nan")}, "'temperature'"),
        ([1], {"max_tokens": 2}, "max_new_tokens"),
        ([1], {"eos_token_id": 100}, "last is 99"),
        ([1, 2], {"max_length": 2}, "Give max_new_tokens"),
        ([1], {"num_beams": 2, "top_k": 5}, "does not sample"),
    ],
)
def test_bad_prompts_and_settings_are_named(generator, prompt, settings, problem):
    with pytest.raises(tb.ArgumentError, match=problem):
        generator.generate(prompt, **settings)


def test_no_token_is_chosen_from_scores_that_mean_nothing(generator):
    with pytest.raises(tb.RunError, match="ban every token"):
        generator.generate([1], suppress_tokens=list(range(100)))
