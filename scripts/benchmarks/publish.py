"""Merge results into docs/benchmarks.json, and redraw the performance page and the chart from it.

Each suite owns the part of the page between its two markers. All other text, such as the cause of a
missed target, is written by hand and kept.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from scripts.benchmarks import chart, results
from scripts.benchmarks.measure import Figure, rounded

DOCS = Path(__file__).resolve().parents[2] / "docs"


def publish(fresh: Mapping[str, results.SuiteResult], docs: Path = DOCS) -> None:
    store, page = docs / "benchmarks.json", docs / "performance.md"
    suites = (results.load(store) if store.exists() else {}) | dict(fresh)
    results.save(suites, store)
    page.write_text(with_figures(page.read_text(encoding="utf-8"), suites), encoding="utf-8")
    (docs / "benchmarks.svg").write_text(chart.draw(suites), encoding="utf-8")
    print(f"Published in {page}, beside benchmarks.json and benchmarks.svg.")


def with_figures(page: str, suites: Mapping[str, results.SuiteResult]) -> str:
    """`page` with each suite's part up to date. A suite that has none yet gets one at the end."""
    names = sorted(suites, key=results.rank)
    parts = {name: _section(suites[name]) for name in names} | {"machines": _machines(names, suites)}
    for name, part in parts.items():
        start, end = f"<!-- generated: {name} -->", f"<!-- end of generated: {name} -->"
        if start not in page:
            page = f"{page.rstrip()}\n\n## {_title(name)}\n\n{start}\n{end}\n"
        before, _, rest = page.partition(start)
        _, closed, after = rest.partition(end)
        if not closed:
            raise ValueError(f"The performance page has {start} but not {end}. Put it back.")
        page = f"{before}{start}\n\n{part}\n\n{end}{after}"
    return page


def _title(name: str) -> str:
    return name.replace("gpu_", "GPU: ").replace("gpu", "GPU") if results.needs_gpu(name) else name.title()


def _section(suite: results.SuiteResult) -> str:
    lines, shown = ["| Work | Measure | Result | Target | Readings |", "|---|---|---:|---|---|"], set()
    for figure in suite.figures:
        readings = "" if (figure.work, figure.details) in shown else figure.details
        shown.add((figure.work, figure.details))
        cells = (figure.work, figure.measure, _result(figure), figure.target, readings)
        lines.append(f"| {' | '.join(_escaped(cell) for cell in cells)} |")
    return "\n".join([*lines, "", suite.method])


def _machines(names: list[str], suites: Mapping[str, results.SuiteResult]) -> str:
    """Each machine once, with the suites that it measured."""
    measured: dict[str, list[str]] = {}
    for name in names:
        versions = ", ".join(f"{library} {version}" for library, version in suites[name].versions.items())
        measured.setdefault(f"{', '.join(suites[name].machine.values())}; {versions}", []).append(f"`{name}`")
    return "\n".join(f"- {', '.join(listed)}: {machine}." for machine, listed in measured.items())


def _result(figure: Figure) -> str:
    """Rounded, but never so far that a miss reads as the target itself."""
    text = rounded(figure.value)
    hidden = not figure.met and float(text.replace(",", "")) in (figure.at_most, figure.at_least)
    return f"{figure.value:.6g}" if hidden else text


def _escaped(cell: str) -> str:
    return re.sub(r"([|\[\]])", r"\\\1", cell) if "`" not in cell else cell.replace("|", r"\|")
