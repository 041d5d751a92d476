"""The text of each line that the detector found, from top to bottom.

Their number and widths vary, which an ensemble cannot express, so this model calls the recogniser itself.
"""

import asyncio
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import triton_python_backend_utils as pb_utils

THRESHOLD = 0.3
MAX_LINES = 1000
AT_ONCE = 16
HEIGHT, MAX_WIDTH = 48, 3200
# Lines are padded to a multiple of this, so that those of like width share a run.
WIDTH_STEP = 160


class TritonPythonModel:
    def initialize(self, args):
        characters = Path(pb_utils.get_model_dir(), "characters.txt").read_text("utf-8").split("\n")
        self.characters = ["", *filter(None, characters), " "]

    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        picture = pb_utils.get_input_tensor_by_name(request, "picture").as_numpy()
        text_map = pb_utils.get_input_tensor_by_name(request, "text_map").as_numpy()[0, 0]
        boxes, lines = find_boxes(text_map, picture.shape), []
        if len(boxes) > MAX_LINES:
            message = f"The picture has over {MAX_LINES} pieces of text. Send it in parts."
            return pb_utils.InferenceResponse(
                error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            )
        for start in range(0, len(boxes), AT_ONCE):
            crops = (cut_out(picture, box) for box in boxes[start : start + AT_ONCE])
            lines += await asyncio.gather(*map(self.read, crops))
        found = np.array([line for line in lines if line], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("lines", found)])

    async def read(self, crop):
        call = pb_utils.InferenceRequest(
            model_name="recognizer", inputs=[pb_utils.Tensor("x", crop[None])], requested_output_names=[]
        )
        response = await call.async_exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        # The model repeats a character for as long as it sees it, and gives class 0 between two.
        likeliest = response.output_tensors()[0].as_numpy()[0].argmax(axis=1)
        return "".join(self.characters[index] for index, _ in groupby(likeliest)).strip()


def find_boxes(text_map, shape):
    """The bottom left, top left and top right corner of each line, in a picture of that shape."""
    marked, boxes = np.uint8(text_map > THRESHOLD), []
    scale = np.float32(shape[1::-1]) / np.float32(text_map.shape[::-1])
    for outline in cv2.findContours(marked, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        centre, sides, angle = cv2.minAreaRect(outline)
        if min(sides) >= 3:
            turns = round(angle / 90)
            width, height = sides[::-1] if turns % 2 else sides
            margin = 1.6 * width * height / (width + height)  # The map marks only a line's core.
            corners = cv2.boxPoints((centre, (width + margin, height + margin), angle - 90 * turns))
            boxes.append(corners[:3] * scale)
    return sorted(boxes, key=lambda box: box[0, 1] + box[2, 1])


def cut_out(picture, box):
    height, width = np.linalg.norm(np.diff(box, axis=0), axis=1)
    width = min(max(round(HEIGHT * width / height), 1), MAX_WIDTH)
    level = cv2.getAffineTransform(box, np.float32([[0, HEIGHT], [0, 0], [width, 0]]))
    line = cv2.warpAffine(picture, level, (width, HEIGHT), borderMode=cv2.BORDER_REPLICATE)
    return np.pad(line, [(0, 0), (0, -width % WIDTH_STEP), (0, 0)], constant_values=128)
