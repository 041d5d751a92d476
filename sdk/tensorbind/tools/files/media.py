"""Pictures and sound, which Pillow and soundfile decode."""

import re
import warnings
from importlib.util import find_spec

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, MissingDependencyError
from tensorbind.tools.files.stored import Stored

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")
MAX_SAMPLES = 1 << 29

# Pillow would hand some other formats to programs such as Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_PICTURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_SOUND = re.compile(rb"RIFF....WAVE|fLaC[\0\x80]|OggS\0|ID3[\2-\4]|FORM....AIF", re.DOTALL)


class Picture(Stored):
    def pixels(self, channels: int, dtype: DataType) -> Array:
        """A new HWC array of grey, RGB or RGBA, as a viewer shows it: upright, and on white if clear."""
        _require("PIL", self.subject)
        from PIL import Image, ImageOps, UnidentifiedImageError

        try:
            with (
                warnings.catch_warnings(action="ignore"),
                Image.open(self.rewound(), formats=_FORMATS) as file,
            ):
                is_film = getattr(file, "is_animated", False) and file.format != "MPO"
                picture = ImageOps.exif_transpose(file)
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            reason = "its format is not known" if isinstance(error, UnidentifiedImageError) else error
            raise ArgumentError(f"{self.subject} cannot be read as a picture: {reason}") from None
        if is_film:
            raise ArgumentError(f"{self.subject} has several frames. Save each as a file in a folder.")
        is_deep = picture.mode.startswith("I;16") or (picture.mode == "I" and file.format in ("PNG", "PPM"))
        if is_deep and dtype is DataType.UINT16:
            return np.repeat(np.array(picture, np.uint16)[..., None], channels, axis=2)
        if dtype is not DataType.UINT8 or (picture.mode in "IF" and not is_deep):
            raise ArgumentError(
                f"{self.subject} has pixels of Pillow's mode {picture.mode}, whose range is not that of "
                f"{dtype}. Convert it, and save the array with numpy.save."
            )
        if is_deep:  # Pillow would clip these values instead of scaling them.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        picture = picture.convert("RGBA")
        if channels != 4:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
            picture = picture.convert("L" if channels == 1 else "RGB")
        return np.atleast_3d(np.array(picture))


class Sound(Stored):
    rate = 0
    """Samples per second, once they have been read."""

    def samples(self, *, mono: bool, dtype: DataType) -> Array:
        """A new array of [time, channels]: floats from -1 to 1, or integers at their type's full scale."""
        _require("soundfile", self.subject)
        import soundfile

        try:
            with soundfile.SoundFile(self.rewound()) as file:
                if file.frames * file.channels > MAX_SAMPLES:
                    raise ArgumentError(
                        f"{self.subject} is over the limit of {MAX_SAMPLES:,} samples. Cut it."
                    )
                # libsndfile would not scale a file of floats that is read as integers.
                wide = "float64" if dtype in (DataType.INT32, DataType.FLOAT64) else "float32"
                values, self.rate = file.read(dtype=wide, always_2d=True), file.samplerate
        except soundfile.LibsndfileError as error:
            raise ArgumentError(f"{self.subject} cannot be read as sound: {error.error_string}") from None
        if not values.size:
            raise ArgumentError(f"{self.subject} has no samples.")
        values = values.mean(axis=1, keepdims=True) if mono else values
        if dtype.kind == "int":
            full = 2 ** (dtype.bits - 1)
            values = np.round(np.nan_to_num(values) * full).clip(-full, full - 1)
        return np.asarray(values, dtype.dtype)


def media_type(head: bytes, suffix: str) -> type[Picture | Sound] | None:
    """What a file holds, by its first bytes or else by its suffix."""
    if _PICTURE.match(head):
        return Picture
    if _SOUND.match(head) or suffix in SOUND_SUFFIXES:
        return Sound
    return Picture if suffix in PICTURE_SUFFIXES else None


def _require(module: str, subject: str) -> None:
    if find_spec(module) is None:
        raise MissingDependencyError(
            f'Reading {subject} needs the `media` extra. In tensorbind\'s folder, run: pip install ".[media]"'
        )
