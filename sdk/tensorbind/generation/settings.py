"""How tokens are chosen, under the names that generation_config.json has."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from tensorbind import ArgumentError, ConfigError

Token = NonNegativeInt
_DEFAULT_NEW_TOKENS = 256
# Settings of transformers that would change the tokens, each with the value at which it does nothing.
_UNSUPPORTED = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "min_p": 0,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "return_timestamps": False,
    "sequence_bias": None,
    "stop_strings": None,
    "top_h": None,
    "typical_p": 1,
}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_new_tokens: NonNegativeInt | None = None
    max_length: PositiveInt | None = None
    min_new_tokens: NonNegativeInt = 0
    min_length: NonNegativeInt = 0
    eos_token_id: Token | list[Token] = []

    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0)] = 1
    top_k: NonNegativeInt = 50
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    seed: NonNegativeInt | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    no_repeat_ngram_size: NonNegativeInt = 0
    suppress_tokens: list[Token] = []
    begin_suppress_tokens: list[Token] = []
    bad_words_ids: list[Annotated[list[Token], Field(min_length=1)]] = []

    num_beams: Annotated[int, Field(ge=1, le=256)] = 1
    length_penalty: float = 1
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False

    decoder_start_token_id: Token | None = None
    forced_decoder_ids: list[tuple[PositiveInt, Token | None]] = []
    forced_bos_token_id: Token | None = None
    forced_eos_token_id: Token | None = None

    # Whisper's.
    language: str | None = None
    task: str | None = None
    lang_to_id: dict[str, Token] = {}
    task_to_id: dict[str, Token] = {}
    no_timestamps_token_id: Token | None = None

    @classmethod
    def from_export(cls, stated: Mapping[str, Any]) -> "Settings":
        for name, idle in _UNSUPPORTED.items():
            if stated.get(name) not in (None, idle):
                raise ConfigError(
                    f"The generation config sets {name}, which Generator lacks. To do without it, give the "
                    "other settings as Generator(..., generation_config={...})."
                )
        return _validated({n: v for n, v in stated.items() if n in cls.model_fields and v is not None})

    def with_changes(self, given: Mapping[str, Any]) -> "Settings":
        """A setting for sampling turns it on, and a temperature of 0 turns it off."""
        changes = {name: value for name, value in given.items() if value is not None}
        if changes.keys() & {"temperature", "top_k", "top_p"}:
            changes.setdefault("do_sample", True)
        if "max_length" in changes:
            changes.setdefault("max_new_tokens", None)
        settings = _validated(dict(self) | changes)
        if settings.samples and settings.num_beams > 1:
            raise ArgumentError("Beam search does not sample. Give do_sample=False, or num_beams=1.")
        return settings

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def stop_tokens(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]

    def most_new(self, known: int) -> int:
        """How many tokens may follow this many."""
        if self.max_new_tokens is not None or self.max_length is None:
            return _DEFAULT_NEW_TOKENS if self.max_new_tokens is None else self.max_new_tokens
        if known >= self.max_length:
            raise ArgumentError(
                f"The prompt has {known} tokens, and max_length is {self.max_length}. Give max_new_tokens."
            )
        return self.max_length - known

    def opening(self) -> list[list[int]]:
        """For each of the tokens that an encoder-decoder starts with, those that it may choose from."""
        if self.decoder_start_token_id is None:
            raise ConfigError(
                "The decoder's first token is not known. Keep generation_config.json beside the model, or "
                "give decoder_start_token_id."
            )
        languages = {name.strip("<|>"): token for name, token in self.lang_to_id.items()}
        forced = {at: [token] for at, token in self.forced_decoder_ids if token is not None}
        if self.language or languages:
            forced[1] = _named("language", self.language, languages) or forced.get(1) or [*languages.values()]
        if self.task or self.task_to_id:
            forced[2] = _named("task", self.task, self.task_to_id) or forced.get(2, [])
            forced[2] = forced[2] or _named("task", "transcribe", self.task_to_id)
        if sorted(forced) != list(range(1, len(forced) + 1)):
            raise ArgumentError(f"forced_decoder_ids has the places {sorted(forced)}. Number them from 1 up.")
        opening = [[self.decoder_start_token_id], *(forced[at] for at in sorted(forced))]
        last = self.no_timestamps_token_id
        return opening if last is None or opening[-1] == [last] else [*opening, [last]]


def _named(setting: str, name: str | None, tokens: Mapping[str, int]) -> list[int]:
    if name is not None and name not in tokens:
        raise ArgumentError(f"The model has no {setting} {name!r}. It has: {', '.join(tokens) or 'none'}.")
    return [] if name is None else [tokens[name]]


def _validated(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        cure = f"There are: {', '.join(Settings.model_fields)}" if first["type"] == "extra_forbidden" else ""
        raise ArgumentError(
            f"Generation setting {first['loc'][0]!r} cannot be {first['input']!r:.80}. "
            f"{cure or first['msg']}."
        ) from None
