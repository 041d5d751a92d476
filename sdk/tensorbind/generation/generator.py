"""Generator: runs searches on streams."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensorbind import ArgumentError, Config, ConfigError, Stream, Streams, UsageError, create_predictor
from tensorbind.generation import exports
from tensorbind.generation.choosing import Scores
from tensorbind.generation.search import Search, answer_encoder, continue_prompt, one_at_a_time
from tensorbind.generation.settings import Settings

Model: TypeAlias = str | os.PathLike[str] | bytes | Config
# A search, with any inputs that its steps need beside the tokens.
_Job: TypeAlias = tuple[Search, dict[str, Any]]
_CONFIG_FILES = ".toml", ".json", ".yaml", ".yml"
_DECODERS_OWN = "inputs", "outputs", "state"


class Generator:
    """Continues prompts, for one thread at a time.

    `model` is an export's folder, a decoder with a cache, or its Config. An `encoder` and the settings of
    `generation_config` are found beside it unless they are given. `config` takes Config's settings.
    """

    def __init__(
        self,
        model: Model,
        *,
        encoder: Model | None = None,
        generation_config: Mapping[str, Any] | None = None,
        **config: Any,
    ) -> None:
        if isinstance(model, str | os.PathLike) and Path(model).is_dir():
            model = exports.decoder_in(Path(model))
        decoder = _config(model).replace(**config | {"state": "auto"})
        stated = (
            exports.generation_config_of(decoder.model) if generation_config is None else generation_config
        )
        self._defaults = Settings.from_export(stated)
        self._streams = Streams(decoder.replace(outputs=decoder.outputs or {"logits": "last"}))
        if not decoder.outputs and len(self._streams.output_specs()[0].shape or ()) < 2:
            self._streams.close()  # Its logits have no axis of tokens, so that took the last word's.
            self._streams = Streams(decoder.replace(outputs=["logits"]))
        inputs = self._streams.input_specs()
        encoded = [spec for spec in inputs if spec.name.startswith("encoder") and len(spec.shape or ()) == 3]
        needed = [spec.name for spec in inputs if not spec.optional and spec not in encoded]
        if len(needed) != 1 or len(encoded) > 1 or (encoder is not None and not encoded):
            raise ConfigError(
                "Generator gives a decoder its token ids and, with an encoder, encoder_hidden_states. This "
                f"one takes {needed + [spec.name for spec in encoded]}. Step it with Streams."
            )
        self._ids, self._logits = needed[0], self._streams.output_specs()[0].name
        self._is_one_at_a_time = any(
            spec.name == self._ids and (spec.shape or [])[1:] == [1] for spec in inputs
        )
        self._encoder, self._rank = None, 1
        if encoded:
            self._encoded = encoded[0]
            shared: dict[str, Any] = {
                "device": decoder.device,
                "threads": decoder.threads,
                "timeout": decoder.timeout,
            }
            shared |= {name: value for name, value in config.items() if name not in _DECODERS_OWN}
            encoder = exports.encoder_beside(decoder.model) if encoder is None else encoder
            self._encoder = create_predictor(
                encoder if isinstance(encoder, Config) else Config(encoder, **shared)
            )
            self._rank = len(self._encoder.input_specs()[0].shape or (1, 1)) - 1

    def generate(self, prompt: ArrayLike | Sequence[ArrayLike], **settings: Any) -> Any:
        """The new tokens as a list, with any stop token. Several prompts give a list for each. Blocks.

        A prompt is token ids, or for an encoder of sound or pictures one sample's features.
        """
        chosen, is_many = self._defaults.with_changes(settings), _depth(prompt) > self._rank
        prompts: list[Any] = list(prompt) if is_many else [prompt]  # type: ignore[arg-type]
        found: list[list[int]] = [[] for _ in prompts]
        for _ in self._steps(
            [self._job(each, chosen, tokens) for each, tokens in zip(prompts, found, strict=True)]
        ):
            pass
        return found if is_many else found[0]

    def stream(self, prompt: ArrayLike, **settings: Any) -> Iterator[int]:
        """One prompt's new tokens, each as soon as it is chosen. Beam search knows none until its end."""
        found: list[int] = []
        return self._tokens(self._job(prompt, self._defaults.with_changes(settings), found), found)

    def conversation(self) -> "Conversation":
        if self._encoder is not None:
            raise UsageError(
                "An encoder-decoder reads each prompt anew, so it has no conversation. Use generate()."
            )
        return Conversation(self)

    def close(self) -> None:
        self._streams.close()
        if self._encoder is not None:
            self._encoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, prompt: Any, settings: Settings, found: list[int]) -> _Job:
        if self._encoder is None:
            return continue_prompt(self._streams.open(), _token_ids(prompt), 0, settings, found), {}
        first, *others = self._encoder.get_input_names()
        sample = np.array([_token_ids(prompt) if self._rank == 1 else prompt])
        masks = {name: np.ones(sample.shape[:2], bool) for name in others if "attention_mask" in name}
        encoded = self._encoder.predict({first: sample} | masks)[self._encoder.get_output_names()[0]]
        return answer_encoder(self._streams.open(), settings, found), {self._encoded.name: encoded}

    def _tokens(self, job: _Job, found: list[int]) -> Iterator[int]:
        given = 0
        for _ in self._steps([job]):
            yield from found[given:]
            given = len(found)

    def _steps(self, jobs: list[_Job]) -> Iterator[None]:
        """Step all the searches together until each has ended. Yields whenever they have chosen."""
        logits: dict[Stream, Scores] | None = None
        jobs = (
            [(one_at_a_time(search), others) for search, others in jobs] if self._is_one_at_a_time else jobs
        )
        while jobs:
            inputs, going = dict[Stream, dict[str, Any]](), []
            for search, others in jobs:
                try:
                    asked = next(search) if logits is None else search.send(logits)
                except StopIteration:
                    continue
                inputs |= {stream: {self._ids: np.array([ids])} | others for stream, ids in asked.items()}
                going.append((search, {} if others and self._encoded.optional else others))
            yield
            jobs, results = going, self._streams.step(inputs) if going else {}
            logits = {stream: _last_row(outputs[self._logits]) for stream, outputs in results.items()}


class Conversation:
    """Prompts and replies that follow each other, with the cache of all that came before.

    `tokens` is the whole of it so far, and may be edited: the cache is kept as far as it still matches.
    """

    def __init__(self, generator: Generator) -> None:
        self.tokens: list[int] = []
        self._generator, self._stream, self._taken = generator, generator._streams.open(), list[int]()

    def generate(self, more: ArrayLike = (), **settings: Any) -> list[int]:
        """Add `more` to the conversation, and give the reply, which is added too. Blocks."""
        return list(self.stream(more, **settings))

    def stream(self, more: ArrayLike = (), **settings: Any) -> Iterator[int]:
        """The same, token by token. `tokens` changes with each one that is given, and not before."""
        chosen = self._generator._defaults.with_changes(settings)
        prompt = _token_ids([*self.tokens, *(_token_ids(more) if _depth(more) != 1 or np.size(more) else ())])
        # A fork, so that an earlier reply which is still being read cannot add to this cache.
        stream, found = self._stream.fork(), list[int]()
        most = min(stream.length(), len(prompt) - 1)
        cached = next((at for at in range(most) if prompt[at] != self._taken[at]), most)
        if cached < stream.length():
            try:
                stream.truncate(cached)
            except UsageError:  # State of a fixed size cannot be rewound.
                cached = 0
        stream = stream if cached else self._generator._streams.open()
        self._stream, self._taken = stream, (taken := list(prompt))
        for token in self._generator._tokens(
            (continue_prompt(stream, prompt, cached, chosen, found), {}), found
        ):
            taken.append(token)
            self.tokens = list(taken) if self._stream is stream else self.tokens
            yield token


def _config(model: Model) -> Config:
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in _CONFIG_FILES:
        return Config.from_file(model)
    return model if isinstance(model, Config) else Config(model)


def _depth(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_depth(value[0]) if value else 0)
    return int(np.ndim(value))


def _token_ids(prompt: Any) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_list = isinstance(ids, list | tuple | range) and len(ids) > 0
    if not is_list or not all(isinstance(each, int | np.integer) and 0 <= each < 2**31 for each in ids):
        raise ArgumentError(
            f"A prompt is a list of one or more token ids, from a tokenizer, not {prompt!r:.80}."
        )
    return [int(each) for each in ids]


def _last_row(logits: Any) -> Scores:
    row: Scores = logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32, copy=False)
    return row
