"""How an output is fed back as an input."""

from typing import Annotated

from pydantic import Field, model_validator

from tensorbind.config.base import Settings
from tensorbind.config.fields import Integer, Name, Number


class State(Settings):
    """Where an output goes for the next run. A plain name is short for `State(input=name)`."""

    input: Name
    """The input that receives the output. A `*` stands for what the output's `*` matched."""
    shape: tuple[Annotated[Integer, Field(ge=0)], ...] | None = None
    """The shape before the first run, where the model does not make it plain."""
    grows: Integer | None = None
    """The axis that grows from run to run."""
    fill: Number = 0
    """The value of every element before the first run."""
    held: bool = False
    """Keep what the first run gives, as for cross-attention. `shape` must then be empty on one axis."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"input": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_axis(self) -> "State":
        if self.held and (self.grows is not None or 0 not in (self.shape or ())):
            raise ValueError("held state starts empty and never grows. Give a shape with a 0, and no grows.")
        if self.shape is not None and self.grows is not None:
            rank = len(self.shape)
            if not -rank <= self.grows < rank:
                raise ValueError(f"grows is axis {self.grows}, but shape {list(self.shape)} has {rank} axes.")
        return self
