"""Translate English sentences with t5-small, by beam search."""

import sys
from pathlib import Path

from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For `python examples/...`.

from examples import command
from models import stock
from tensorbind.generation import Generator


def main(arguments: list[str] | None = None) -> None:
    parser = command.parser_for(__doc__, "an export's folder")
    parser.add_argument("sentences", nargs="*", default=["The lighthouse keeper reads a book."])
    parser.add_argument("--to", default="German", choices=["French", "German", "Romanian"])
    options = parser.parse_args(arguments)
    folder = options.model or stock.t5_small()
    with Generator(folder, device=options.device) as generator:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        prompts = [tokenizer.encode(f"translate English to {options.to}: {s}").ids for s in options.sentences]
        print(*tokenizer.decode_batch(generator.generate(prompts, num_beams=4)), sep="\n")


if __name__ == "__main__":
    command.run(main)
