"""Gives a picture or a sound the form that a model's input declares, and guesses no scaling."""

import numpy as np

from tensorbind.config import InputFormat
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, ShapeError
from tensorbind.graph.inputs import picture_layout
from tensorbind.graph.specs import Dim, TensorSpec
from tensorbind.tools.files.media import Picture, Sound


def fit_picture(
    picture: Picture, spec: TensorSpec, shape: list[int] | None, given: InputFormat, *, bgr: bool
) -> Array:
    subject, setting = f"Input {spec.name!r}", f"`inputs` for {spec.name!r} in a Config file"
    if spec.dtype not in (DataType.UINT8, DataType.UINT16):
        raise DataTypeError(
            f"{picture.subject} is a picture, but input {spec.name!r} takes {spec.dtype}, and the model does "
            f'not say how pixels are scaled. Set {setting}: dtype = "uint8", with the scale, mean and std '
            "that the model was trained with."
        )
    dims: list[Dim] = list(shape or spec.shape or [])
    layout = given.layouts()[0] or picture_layout(TensorSpec(spec.name, spec.dtype, dims))
    layout = layout or ("HW" if len(dims) == 2 else "")
    sizes = dict(zip(layout, dims, strict=False))
    channels = sizes.get("C", 1) if isinstance(sizes.get("C", 1), int) else 3
    if not {*"HW"} <= {*layout} or channels not in (1, 3, 4):
        raise ShapeError(
            f"{subject} takes shape {spec.shape_text}, which does not tell where the rows, columns and 1, 3 "
            f"or 4 channels of {picture.subject} go. Name them with model_layout, under {setting}."
        )
    pixels = picture.pixels(int(channels), spec.dtype)
    if bgr and channels != 1:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    wanted = sizes.get("H"), sizes.get("W")
    if any(isinstance(side, int) and side != own for side, own in zip(wanted, pixels.shape, strict=False)):
        raise ShapeError(
            f"{subject} takes shape {shape or spec.shape_text}, but {picture.subject} is {len(pixels)} "
            f"pixels high and {pixels.shape[1]} wide. Set resize or letterbox, under {setting}."
        )
    return _arranged(pixels, "HWC", layout)


def fit_sound(sound: Sound, spec: TensorSpec, shape: list[int] | None, given: InputFormat) -> list[Array]:
    """The whole recording, or its consecutive chunks if the length is fixed. Silence fills the last."""
    subject, dtype = f"Input {spec.name!r}", spec.dtype
    if dtype is None or (dtype.kind != "float" and dtype not in (DataType.INT16, DataType.INT32)):
        raise DataTypeError(f"{subject} takes {dtype}, but {sound.subject} is sound: floats, int16 or int32.")
    if dtype.kind == "float" and given.scale != (1,):
        raise DataTypeError(
            f"{sound.subject} is read as floats from -1 to 1, which the Config would scale again. In its "
            f'`inputs` for {spec.name!r}, set dtype = "int16" or remove the scale.'
        )
    dims: list[Dim] = list(shape or spec.shape or [])
    layout = _sound_layout(dims, given)
    if layout is None:
        raise ShapeError(
            f"{subject} takes shape {spec.shape_text}, which is not that of the samples of {sound.subject}: "
            "[time], [batch, time], or with an axis of 1 or 2 channels. Compute any features first."
        )
    sizes = dict(zip(layout, dims, strict=True))
    samples = sound.samples(mono=sizes.get("C", 1) == 1, dtype=dtype)
    if isinstance(channels := sizes.get("C"), int) and samples.shape[1] == 1:
        samples = np.repeat(samples, channels, axis=1)
    length = sizes["T"] if isinstance(sizes["T"], int) and sizes["T"] else len(samples)
    samples = np.pad(samples, [(0, -len(samples) % length), (0, 0)])
    return [_arranged(chunk, "TC", layout) for chunk in samples.reshape(-1, length, samples.shape[1])]


def _sound_layout(dims: list[Dim], given: InputFormat) -> str | None:
    stated = given.layouts()[0]
    if len(times := [axis for axis in stated if axis not in "NC"]) == 1 and len(stated) == len(dims):
        return stated.replace(times[0], "T")
    if len(dims) == 3:
        return "NCT" if dims[1] in (1, 2) else "NTC" if dims[2] in (1, 2) else None
    if len(dims) == 2:
        return "CT" if dims[0] == 2 else "TC" if dims[1] in (1, 2) else "NT"
    return "T" if len(dims) == 1 else None


def _arranged(array: Array, own: str, layout: str) -> Array:
    """An axis that only one side has is of size 1."""
    order = [own.index(axis) for axis in (*layout, *(a for a in own if a not in layout)) if axis in own]
    shape = [array.shape[own.index(axis)] if axis in own else 1 for axis in layout]
    return np.ascontiguousarray(array.transpose(order)).reshape(shape)
