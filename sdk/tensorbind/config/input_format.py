"""How the caller's data differs from what a model's input takes."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from tensorbind.config.base import Settings, brief
from tensorbind.config.fields import Number
from tensorbind.dtypes import DataType
from tensorbind.errors import TensorbindError

MAX_SIDE = 1 << 15


def _finite(value: float) -> float:
    if not abs(value) <= float(np.finfo(np.float32).max):
        raise ValueError(f"should be a finite number that fits in float32, but it is {value}.")
    return value


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = np.ravel(value).tolist()
    if isinstance(value, set | frozenset) or (isinstance(value, list | tuple) and not value):
        raise ValueError(
            f"should be a number, or a list with one for each channel, but it is {brief(value)}."
        )
    return value if isinstance(value, list | tuple) else (value,)


Finite = Annotated[Number, AfterValidator(_finite)]
PerChannel = Annotated[tuple[Finite, ...], BeforeValidator(_listed)]


class InputFormat(Settings):
    """What the caller gives for one input. The model gets `(value * scale - mean) / std`.

    `scale`, `mean` and `std` are one number, or one for each channel in the model's order.
    """

    dtype: str | None = None
    """The caller's element type. None is the model's."""
    layout: str | None = None
    """The caller's axes, a letter each, such as "NHWC" or "HWC". None is the model's."""
    model_layout: str | None = None
    """The model's axes. None is "NCHW"."""
    reverse_channels: bool = False
    """Whether the channels come in the opposite order, as BGR for a model of RGB."""
    resize: bool | tuple[int, int] = False
    """Resize bilinearly to this (height, width), or with True to the model's fixed size."""
    letterbox: bool = False
    """Resize with the aspect ratio kept, and put the result in the middle of a border."""
    fill: Finite | None = None
    """The border's value, in the caller's units. None is 114 for uint8, and otherwise 0."""
    scale: PerChannel = (1.0,)
    mean: PerChannel = (0.0,)
    std: PerChannel = (1.0,)

    @field_validator("dtype", mode="before")
    @classmethod
    def _type_name(cls, value: Any) -> str | None:
        if value is None:
            return None
        try:
            dtype = DataType.of(value)
            if dtype.kind in ("int", "float") and not dtype.is_extended:
                return str(dtype)
        except TensorbindError:
            pass
        raise ValueError(f"should be a NumPy type such as 'uint8' or 'float32', but it is {brief(value)}.")

    @field_validator("layout", "model_layout")
    @classmethod
    def _axis_letters(cls, value: str | None) -> str | None:
        if value is None:
            return None
        letters = value.strip().upper()
        if not (letters.isascii() and letters.isalpha() and len(set(letters)) == len(letters)):
            raise ValueError(f"should have a letter for each axis, as in 'NHWC', but it is {brief(value)}.")
        return letters

    @field_validator("resize", mode="wrap")
    @classmethod
    def _switch_or_size(cls, value: Any, read: Any) -> Any:
        try:
            size = read(False if value is None else value.tolist() if hasattr(value, "tolist") else value)
            if isinstance(size, bool) or all(0 < side <= MAX_SIDE for side in size):
                return size
        except ValueError:
            pass
        raise ValueError(f"should be true, or [height, width] of 1 to {MAX_SIDE}, but it is {brief(value)}.")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if not np.array(self.std, np.float32).all():
            raise ValueError(f"std divides the values, so it cannot be 0, but it is {brief(self.std)}.")
        if len({len(self.scale), len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError("scale, mean and std each have one number, or one for each channel. Match them.")
        if self.fill is not None and not self.letterbox:
            raise ValueError("fill has no effect without letterbox. Add that, or remove fill.")
        return self

    def layouts(self) -> tuple[str, str]:
        """The caller's axes and the model's. Both are "" for values that are only converted and scaled."""
        per_channel = max(map(len, (self.scale, self.mean, self.std))) > 1
        has_axes = self.layout or self.reverse_channels or self.resize or self.letterbox or per_channel
        inner = self.model_layout or ("NCHW" if has_axes else "")
        return self.layout or inner, inner
