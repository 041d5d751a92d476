"""Chat with SmolLM2-135M-Instruct. Type a line, and the reply is written as it comes.

The conversation keeps its cache, so each turn runs only the tokens that are new.
"""

import sys
from pathlib import Path

from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For `python examples/...`.

from examples import command
from models import stock
from tensorbind.generation import Generator


def main(arguments: list[str] | None = None) -> None:
    options = command.parser_for(__doc__, "an export's folder").parse_args(arguments)
    folder = options.model or stock.smollm2()
    chat = Generator(folder, device=options.device).conversation()
    tokenizer, messages = AutoTokenizer.from_pretrained(folder), []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        chat.tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        # A character can span several tokens, and the stream holds it back until it is whole.
        text, reply = DecodeStream(skip_special_tokens=True), ""
        for token in chat.stream():
            reply += (piece := text.step(tokenizer.backend_tokenizer, token) or "")
            print(piece, end="", flush=True)
        messages.append({"role": "assistant", "content": reply})
        print()


if __name__ == "__main__":
    command.run(main)
