"""A picture file as blue, green, red pixels: whole, and at a size that the detector takes."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
MAX_PIXELS = 50_000_000
LONGEST_SIDE = 960
STRIDE = 32


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        try:
            picture = as_shown(pb_utils.get_input_tensor_by_name(request, "file").as_numpy().item())
        except (OSError, ValueError, Image.DecompressionBombError):
            message = f"Send a whole picture of up to {MAX_PIXELS:,} pixels, as one of {', '.join(FORMATS)}."
            return pb_utils.InferenceResponse(
                error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            )
        scale = min(1, LONGEST_SIDE / max(picture.size))
        size = [max(1, round(side * scale / STRIDE)) * STRIDE for side in picture.size]
        resized = picture.resize(size, Image.Resampling.BILINEAR)
        outputs = {"picture": np.asarray(picture), "resized": np.asarray(resized)[None]}
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, pixels[..., ::-1]) for name, pixels in outputs.items()]
        )


def as_shown(data):
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    stored = Image.open(io.BytesIO(data), formats=FORMATS)
    if stored.width * stored.height > MAX_PIXELS:
        raise ValueError("too large")
    upright = ImageOps.exif_transpose(stored)
    if upright.mode.startswith("I;16"):
        upright = Image.fromarray(np.uint8(np.asarray(upright) >> 8))
    picture, layer = Image.new("RGB", upright.size, "white"), upright.convert("RGBA")
    picture.paste(layer, mask=layer)
    return picture
