"""The code blocks of the manual. `python -m tests.docs.pages PAGE` runs a page's in the current folder."""

import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])]


@dataclass
class Block:
    page: Path
    line: int
    language: str
    title: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page):
    """Fenced blocks, and indented ones, which have no language."""
    for token in tokens_of(page):
        if token.type in ("fence", "code_block"):
            title = re.search(r'title="([^"]+)"', token.info)
            language = token.info.strip().partition(" ")[0]
            yield Block(page, token.map[0] + 1, language, title[1] if title else "", token.content)


def write_model(path):
    """The `model.onnx` that pages assume: `x` float32 [batch, 4] in, `y` [batch, 2] out."""
    import onnx

    text = """
        <ir_version: 9, opset_import: ["": 17]>
        model (float[batch, 4] x) => (float[batch, 2] y) <float[4, 2] w = {1, 0, 0, 1, 2, 0, 0, 2}> {
            y = MatMul(x, w)
        }"""
    onnx.save(onnx.parser.parse_model(text), path)


def run(page):
    """Run the Python blocks in order, as one program. A block with a title is first saved under it."""
    write_model("model.onnx")
    if any('"encoder.onnx"' in block.text for block in blocks_of(page) if block.language == "python"):
        from models import seeded

        Path("encoder.onnx").write_bytes(seeded.encoder())
    if any('"decoder.onnx"' in block.text for block in blocks_of(page) if block.language == "python"):
        from models import seeded

        Path("decoder.onnx").write_bytes(seeded.decoder(layers=1, heads=2, width=16, vocabulary=100))
    # As a real module, what the page defines can be pickled.
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in blocks_of(page):
        if block.title:
            Path(block.title).parent.mkdir(parents=True, exist_ok=True)
            Path(block.title).write_text(block.text, encoding="utf-8")
        if block.language == "python":
            # The padding makes a traceback show the page's own lines.
            exec(compile("\n" * block.line + block.text, page, "exec"), vars(program))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
