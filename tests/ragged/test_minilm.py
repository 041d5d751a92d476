"""A real sentence encoder."""

import numpy as np
import pytest

import tensorbind as tb
from models import public
from tests.models.sessions import cpu_session
from tests.ragged.padded import load, run

pytestmark = pytest.mark.slow

SETTINGS = {"inputs": "input_ids", "mask": "attention_mask", "fill": {"token_type_ids": 0}}


def sentences(lengths):
    random = np.random.default_rng(0)
    return [random.integers(1000, 30_000, length) for length in lengths]


def largest_error(model, data, **settings):
    results = run(load(model, **SETTINGS, **settings), input_ids=data)["last_hidden_state"]
    session, errors = cpu_session(model, threads=1), []
    for ids, result in zip(data, results, strict=True):
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        (alone,) = session.run(None, {name: value[None] for name, value in feeds.items()})
        errors.append(abs(alone[0] - result).max())
    return max(errors)


def test_each_sentence_gets_what_it_would_alone():
    assert largest_error(public.minilm(), sentences([5, 7, 30, 6, 28, 120, 1])) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"padding": "none"}, {"max_batch": 1}], ids=str)
def test_under_dynamic_quantisation_each_sequence_gets_its_own_result(settings):
    assert largest_error(public.minilm_quantized(), sentences([7, 7, 6, 5]), **settings) < 1e-6


def test_a_sentence_beyond_the_position_table_is_named():
    with pytest.raises(tb.ShapeError, match=r"Sequence 2 of input 'input_ids' is too long.* more than 512"):
        run(load(public.minilm(), **SETTINGS), input_ids=sentences([5, 9, 600, 4]))
