"""Write down the speech in a recording with whisper-tiny, which hears 30 seconds at a time."""

import sys
from pathlib import Path

import numpy as np
from transformers import WhisperProcessor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For `python examples/...`.

from examples import command
from examples.voice_detection import RATE, SAMPLE, read_chunks
from models import stock
from tensorbind.generation import Generator


def main(arguments: list[str] | None = None) -> None:
    parser = command.parser_for(__doc__, "an export's folder")
    parser.add_argument("recording", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--language", help="such as en; by default Whisper finds it")
    options = parser.parse_args(arguments)
    folder = options.model or stock.whisper_tiny()
    with Generator(folder, device=options.device) as generator:
        processor = WhisperProcessor.from_pretrained(folder)
        sound = np.array(list(read_chunks(options.recording))).ravel()
        for start in range(0, len(sound), 30 * RATE):
            features = processor(sound[start : start + 30 * RATE], sampling_rate=RATE).input_features[0]
            tokens = generator.generate(features, language=options.language)
            print(processor.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    command.run(main)
