"""From one row of logits to a token."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorbind import ArgumentError, RunError
from tensorbind.generation.settings import Settings

Scores: TypeAlias = NDArray[np.floating[Any]]


def constrained(scores: Scores, settings: Settings, tokens: Sequence[int], new: int, most: int) -> Scores:
    """Apply penalties and bans, in place. The last `new` of `tokens` were generated, of at `most` so many."""
    if (penalty := settings.repetition_penalty) != 1:
        seen = np.unique(tokens)
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    banned = settings.suppress_tokens + settings.begin_suppress_tokens * (not new)
    if new < settings.min_new_tokens or len(tokens) < settings.min_length:
        banned += settings.stop_tokens
    for *start, last in settings.bad_words_ids:
        is_next = list(tokens[len(tokens) - len(start) :]) == start
        banned += [last] * (is_next and (bool(start) or last not in settings.stop_tokens))
    if (size := settings.no_repeat_ngram_size) and len(tokens) >= size:
        grams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
        banned += grams[(grams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1].tolist()
    forced = settings.forced_eos_token_id if new == most - 1 else None
    forced = settings.forced_bos_token_id if forced is None and len(tokens) == 1 else forced
    if (highest := max([forced or 0, *banned, *settings.stop_tokens])) >= len(scores):
        raise ArgumentError(f"A setting names token {highest}, and the model's last is {len(scores) - 1}.")
    if forced is not None:
        scores[:], scores[forced] = -np.inf, 0
    elif banned:
        scores[banned] = -np.inf
    return scores


def likeliest(scores: Scores) -> int:
    token = int(scores.argmax())  # A NaN counts as the largest.
    if not np.isfinite(scores[token]):
        raise RunError(
            f"The best token's score is {scores[token]}. Check that the model's logits are finite, as they "
            "may not be in float16, and that the settings do not ban every token."
        )
    return token


def highest(scores: Scores, count: int) -> NDArray[np.intp]:
    """The places of the `count` highest scores, best first. 0 takes all."""
    likeliest(scores)
    places = np.argpartition(scores, -count)[-count:] if 0 < count < len(scores) else np.arange(len(scores))
    return places[np.lexsort((places, -scores[places]))]


def sampled(scores: Scores, settings: Settings, random: np.random.Generator) -> int:
    tokens = highest(scores, settings.top_k)
    totals = np.exp((scores[tokens].astype(np.float64) - scores[tokens[0]]) / settings.temperature).cumsum()
    kept = totals[np.searchsorted(totals, settings.top_p * totals[-1])]
    return int(tokens[np.searchsorted(totals, random.random() * kept, side="right")])


def log_softmax(logits: Scores) -> Scores:
    shifted: Scores = logits - logits[likeliest(logits)]
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
