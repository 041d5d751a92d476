import dataclasses
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from scripts.benchmarks import chart, publish, results

FIXTURE = Path(__file__).with_name("benchmarks_v1.json")


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "performance.md").write_text("# Performance\n")
    publish.publish(results.load(FIXTURE), tmp_path)
    return tmp_path


def test_the_page_and_the_chart_show_the_stored_figures():
    suites = results.load(publish.DOCS / "benchmarks.json")
    page = (publish.DOCS / "performance.md").read_text(encoding="utf-8")
    cure = "run: scripts/bench --publish-from docs/benchmarks.json"
    assert publish.with_figures(page, suites) == page, cure
    assert chart.draw(suites) == (publish.DOCS / "benchmarks.svg").read_text(encoding="utf-8"), cure


def test_a_narrow_miss_is_not_rounded_to_its_target(docs):
    page = (docs / "performance.md").read_text()
    assert "| 0.5 | at most 0.8 | tensorbind 5, peer 10 (µs) |" in page
    assert r"| Large \| work | speed over the peer's | 1.4999 | at least 1.5 |" in page


def test_publishing_one_suite_keeps_the_others_and_the_notes(docs):
    page, first = docs / "performance.md", results.load(FIXTURE)["predictor"]
    page.write_text(page.read_text() + "\nThe cause of the miss.\n")
    publish.publish({"state": dataclasses.replace(first, method="Another suite.")}, docs)
    publish.publish({"predictor": dataclasses.replace(first, method="Measured again.")}, docs)

    text = page.read_text()
    assert first.method not in text
    assert text.index("Measured again.") < text.index("The cause of the miss.") < text.index("Another suite.")
    assert list(results.load(docs / "benchmarks.json")) == ["predictor", "state"]


def test_the_bars_of_the_chart_are_in_proportion(docs):
    drawing = ElementTree.parse(docs / "benchmarks.svg").getroot()
    ours, peer = (int(bar.get("width")) for bar in drawing.iterfind("{*}g/{*}rect"))
    assert peer == 2 * ours
    assert "Small <work> & more" in "".join(drawing.itertext())


def test_an_unknown_suite_is_refused_with_the_choices():
    command = [sys.executable, "-m", "scripts.benchmarks", "nonsense"]
    done = subprocess.run(command, cwd=publish.DOCS.parent, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no suite is named nonsense. Choose from: " in done.stderr
