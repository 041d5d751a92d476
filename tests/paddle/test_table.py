"""Every case of the table of verified forms runs on Paddle and on tensorbind."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorbind.paddle.forms.signatures import JSON, PDMODEL, entries, signatures
from tensorbind.paddle.forms.table import cases
from tensorbind.paddle.lowering.program import LOWERINGS
from tests.paddle import page, peers
from tests.paddle.table import faults, passes_lod_on, trials, with_a_lod

ROWS = [(suffix, key) for suffix in (PDMODEL, JSON) for key in signatures() if any(cases(key, suffix))]


@pytest.fixture(scope="module")
def on_paddle(request, tmp_path_factory):
    """Paddle is slow to start, so it runs the cases of all the chosen tests at once."""
    items = (
        item for item in request.session.items if item.originalname == "test_each_case_gives_paddles_results"
    )
    rows = [(item.callspec.params["suffix"], item.callspec.params["key"]) for item in items]
    folders = {suffix: tmp_path_factory.mktemp("cases") for suffix in dict(rows)}

    def of_format(suffix):
        chosen = [(key, part) for each, key in rows if each == suffix for part in parts(key, suffix)]
        return trials(chosen, suffix, folders[suffix])

    with ThreadPoolExecutor() as threads:
        return dict(zip(folders, threads.map(of_format, folders), strict=True))


def parts(key, suffix):
    """The time to load a model grows faster than its branches, of which a detector has many."""
    every, size = list(cases(key, suffix)), 4 if "nms" in key or "proposals" in key else 100
    return [every[at : at + size] for at in range(0, len(every), size)]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("suffix", "key"), ROWS)
def test_each_case_gives_paddles_results(on_paddle, suffix, key):
    own = [trial for trial in on_paddle[suffix] if trial.key == key]
    assert [case for trial in own for case in trial.cases] == list(cases(key, suffix))
    assert [fault for trial in own for fault in faults(trial)] == []


@pytest.mark.slow
def test_an_operator_passes_on_a_lod_where_it_does_in_paddle_2(tmp_path):
    chosen = [(key, own) for key in signatures() if (own := with_a_lod(key))]
    found = {trial.key: passes_lod_on(trial) for trial in trials(chosen, PDMODEL, tmp_path, peers.paddle_2)}
    assert {key: seen for key, seen in found.items() if seen == {not signatures()[key].shares_lod}} == {}


def test_each_operator_has_a_signature_a_lowering_and_cases():
    assert set(signatures()) == set(LOWERINGS) == {key for _, key in ROWS}


def test_the_rows_name_only_arguments_that_exist():
    for keys, text in entries("table.txt"):
        named = {word.partition("=")[0] for word in text.split() if "=" in word}
        assert named <= {name for key in keys for name in signatures()[key].arguments}, keys


def test_the_compatibility_page_shows_the_table():
    assert page.PATH.read_text("utf-8") == page.text(), "Run: python -m tests.paddle.page"
