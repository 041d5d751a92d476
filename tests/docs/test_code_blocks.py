import importlib
import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from tensorbind.config import Config
from tests.api.snapshot import MODULES
from tests.docs.pages import PAGES, ROOT, blocks_of, tokens_of
from tests.docs.shell_blocks import check_shell

# These download models or install a peer.
SLOW_PAGES = {"examples.md", "paddle.md", "arrow.md"}
PARSERS = {"toml": tomllib.loads, "json": json.loads, "yaml": yaml.safe_load}
# Output, and the settings of programs that the serving tests start.
NOT_CODE = {"text", "nginx", "dockerfile"}

BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def named(page):
    return str(page.relative_to(ROOT))


def marks_of(page):
    needs_cuda = any(b.language == "python" and re.search(r'"(cuda|pinned)', b.text) for b in blocks_of(page))
    return [pytest.mark.slow] * (page.name in SLOW_PAGES) + [pytest.mark.mock] * needs_cuda


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=named(page), marks=marks_of(page))
        for page in dict.fromkeys(block.page for block in BLOCKS if block.language == "python")
    ],
)
def test_the_python_of_a_page_runs(page, tmp_path):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-W", "error", "-m", "tests.docs.pages", page],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr
    assert "[mock CUDA]" not in done.stderr


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS if block.language not in {"python", *NOT_CODE}], ids=str
)
def test_a_block_is_valid_in_its_language(block, tmp_path):
    if block.language == "sh":
        check_shell(block.text)
    elif block.language == "pbtxt":
        from tensorbind.serving.repository.model_config import parse_pbtxt

        parse_pbtxt(block.text.encode())
    else:
        assert block.language in PARSERS, f"use python, sh, pbtxt, or one of {sorted({*PARSERS, *NOT_CODE})}"
        document = PARSERS[block.language](block.text)
        # A command's report may name a model too, but it has none of a Config's other settings.
        if isinstance(document, dict) and "model" in document and not {"inputs", "outputs"} & set(document):
            file = tmp_path / f"config.{block.language}"
            file.write_text(block.text, encoding="utf-8")
            Config.from_file(file)


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_links_to_files_lead_somewhere(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    files = [target.partition("#")[0] for target in targets if target and not re.match(r"\w+:", target)]
    assert [file for file in files if not (page.parent / file).exists()] == []


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("tensorbind nonsense", "no command nonsense"),
        ("A=1 tensorbind demo \\\n  --nonsense > out.txt  # why", "--nonsense"),
        ("true && .venv/bin/tensorbind demo extra | cat", "extra"),
        ("scripts/nonsense --slow", "does not exist"),
        ("python -m examples.nonsense", "does not exist"),
        ("echo 'unclosed", "unexpected EOF"),
    ],
)
def test_a_wrong_shell_example_is_caught(line, complaint):
    with pytest.raises(Exception, match=complaint):
        check_shell(line)


def test_the_reference_names_every_public_member_and_no_other():
    sections = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8").split("::: ")[1:]
    parts = [section.partition("\n") for section in sections]
    named = {module: yaml.safe_load(options)["options"]["members"] for module, _, options in parts}
    assert named == {module: importlib.import_module(module).__all__ for module in MODULES}
