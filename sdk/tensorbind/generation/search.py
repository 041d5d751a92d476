"""The search for one prompt's continuation.

A search yields the tokens that each of its streams is to take next, and is sent each stream's logits. So
the searches for several prompts can share every step.
"""

from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorbind import Stream
from tensorbind.generation.choosing import Scores, constrained, highest, likeliest, log_softmax, sampled
from tensorbind.generation.settings import Settings

Search: TypeAlias = Generator[dict[Stream, list[int]], Mapping[Stream, Scores], None]


class _Beam(NamedTuple):
    stream: Stream
    tokens: list[int]
    score: float


def continue_prompt(
    stream: Stream, prompt: list[int], cached: int, settings: Settings, found: list[int]
) -> Search:
    """Add to `found` each token that is settled. The stream has taken the first `cached` of the prompt."""
    if not (most := settings.most_new(len(prompt))):
        return
    logits = yield {stream: prompt[cached:]}
    if settings.num_beams > 1:
        yield from _beam_search(_Beam(stream, prompt, 0), logits, settings, most, found)
        return
    tokens, random = list(prompt), np.random.default_rng(settings.seed)
    while True:
        scores = constrained(logits[stream], settings, tokens, len(found), most)
        token = sampled(scores, settings, random) if settings.samples else likeliest(scores)
        tokens.append(token)
        found.append(token)
        if token in settings.stop_tokens or len(found) == most:
            return
        logits = yield {stream: [token]}


def answer_encoder(stream: Stream, settings: Settings, found: list[int]) -> Search:
    """The same from the decoder's opening tokens, which are not added. Whisper chooses its language there."""
    prompt, cached = list[int](), 0
    for options in settings.opening():
        if len(options) > 1:
            logits = yield {stream: prompt[cached:]}
            cached, options = len(prompt), [options[likeliest(logits[stream][options])]]
        prompt += options
    yield from continue_prompt(stream, prompt, cached, settings, found)


def one_at_a_time(search: Search) -> Search:
    """The same search, for a decoder that takes only one token in a step."""
    with suppress(StopIteration):
        asked = next(search)
        while True:
            for tokens in zip(*asked.values(), strict=True):
                logits = yield {stream: [token] for stream, token in zip(asked, tokens, strict=True)}
            asked = search.send(logits)


def _beam_search(
    root: _Beam, logits: Mapping[Stream, Scores], settings: Settings, most: int, found: list[int]
) -> Search:
    """Every beam is a fork, so the root's stream is left with the prompt alone."""
    width, penalty, beams = settings.num_beams, settings.length_penalty, [root]
    ended: list[tuple[float, list[int]]] = []
    for new in range(1, most + 1):
        scores = np.stack(
            [constrained(log_softmax(logits[b.stream]), settings, b.tokens, new - 1, most) for b in beams]
        )
        if settings.renormalize_logits:
            scores = np.stack([log_softmax(row) for row in scores])
        scores += np.array([[beam.score] for beam in beams], scores.dtype)
        # Enough to fill the beams even if each offers every stop token.
        best = highest(scores.ravel(), width * max(2, 1 + len(settings.stop_tokens)))
        following: list[_Beam] = []
        for rank, (parent, token) in enumerate(divmod(int(place), scores.shape[1]) for place in best):
            tokens, score = [*beams[parent].tokens, token], float(scores[parent, token])
            if score == -np.inf:
                break
            if token in settings.stop_tokens or new == most:
                ended += [(score / new**penalty, tokens)] * (rank < width)
            elif len(following) < width:
                following.append(_Beam(beams[parent].stream.fork(), tokens, score))
        for beam in beams if new > 1 else ():
            beam.stream.close()
        beams, ended = following, sorted(ended, key=lambda each: -each[0])[:width]
        length = most if settings.early_stopping == "never" and penalty > 0 else new
        is_full = len(ended) == width
        if not beams or (
            is_full and (settings.early_stopping is True or beams[0].score / length**penalty <= ended[-1][0])
        ):
            break
        logits = yield {beam.stream: beam.tokens[-1:] for beam in beams}
    found += ended[0][1][len(root.tokens) :]
