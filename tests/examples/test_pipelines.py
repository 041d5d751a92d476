import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer
from tritonclient.utils import InferenceServerException

from examples import pipelines as example
from examples.text_detection import sample_picture
from models import public, stock
from tensorbind.serving import start_server
from tests.models.sessions import DecodingLoop, cpu_session
from tests.serving.clients import Client, metric, wait_until

pytestmark = pytest.mark.slow

LINES = ["Harbour Ferries", "First boat leaves at 07:00", "Bicycles travel free", "SOLD OUT"]
# The recogniser drops spaces, and takes a zero for a letter.
UNSURE = str.maketrans("oO", "00", " ")


@contextmanager
def served(folder):
    server = start_server(folder, http_port=0, grpc_port=0, allow_python_models=True)
    with server, Client("grpc", server) as client:
        yield server, client


def test_passages_are_ranked_by_the_scores_of_session_run(tmp_path):
    export = stock.cross_encoder()
    session, tokenizer = cpu_session(export / "model.onnx"), Tokenizer.from_file(f"{export}/tokenizer.json")
    tokenizer.enable_truncation(512)
    passages = [*example.QUERY_AND_PASSAGES[1:], "", "Färjan går klockan sju. " * 200]
    queries = [example.QUERY_AND_PASSAGES[0], "Can I bring a bike?"] * 4

    def score(query, passage):
        pair = tokenizer.encode(query, passage)
        rows = {"input_ids": pair.ids, "attention_mask": pair.attention_mask, "token_type_ids": pair.type_ids}
        return session.run(None, {name: np.array([row]) for name, row in rows.items()})[0].item()

    expected = {q: sorted(((score(q, p), p) for p in passages), reverse=True) for q in set(queries)}
    with served(example.ranking(tmp_path / "models")) as (server, client), ThreadPoolExecutor(12) as threads:
        answers = list(threads.map(partial(example.rank, client, passages=passages), queries))
        assert metric(server, "tensorbind_runs_total", model="cross_encoder") < len(queries)
        with pytest.raises(InferenceServerException, match=r"'tokenize'.*Send 1 to 1000 passages"):
            example.rank(client, "anything", [])
    for query, answer in zip(queries, answers, strict=True):
        assert answer == [(pytest.approx(value, abs=1e-3), passage) for value, passage in expected[query]]
    assert [answer[0][1] for answer in answers[:2]] == [passages[1], passages[0]]


def test_the_text_of_a_picture_is_read_however_it_was_saved(tmp_path):
    def saved(picture, kind="PNG", **options):
        picture.save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    picture, sideways = sample_picture(), Image.Exif()
    grey, sideways[274] = picture.convert("L"), 6
    files = [
        saved(picture),
        saved(picture.rotate(90, expand=True), "JPEG", exif=sideways, quality=95),
        saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)),
        saved(Image.merge("LA", [Image.new("L", grey.size), grey.point(lambda value: 255 - value)])),
    ]
    folder = example.reading(tmp_path / "models", public.ppocr_detector(), public.ppocr_recognizer())
    with served(folder) as (_, client), ThreadPoolExecutor(4) as threads:
        for lines in threads.map(partial(example.read, client), files):
            assert [line.translate(UNSURE) for line in lines] == [line.translate(UNSURE) for line in LINES]
        assert example.read(client, saved(Image.new("RGB", (1, 1)))) == []
        for damaged in b"", files[0][:500], saved(Image.new("1", (8000, 8000))):
            with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*Send a whole picture"):
                example.read(client, damaged)


def test_clients_get_their_own_tokens_from_shared_runs_and_leave_no_sequence_open(tmp_path):
    export = stock.distilgpt2()
    session, tokenizer = cpu_session(export / "model.onnx"), Tokenizer.from_file(f"{export}/tokenizer.json")
    prompts = [
        "The old lighthouse keeper",
        "One, two, three,",
        "東京は日本の",
        "In the morning, the first ferry",
    ]

    def alone(prompt):
        loop, unseen, made = DecodingLoop(session), tokenizer.encode(prompt).ids, []
        for _ in range(12):
            made += (unseen := [int(loop.step([unseen])[0, -1].argmax())])
        return tokenizer.decode(made).rstrip("\ufffd")

    def streamed(prompt):
        with Client("grpc", server) as own:
            return list(example.complete(own, prompt, 12))

    with (
        served(example.completion(tmp_path / "models")) as (server, client),
        ThreadPoolExecutor(4) as threads,
    ):
        answers = list(threads.map(streamed, prompts))
        rows, runs = (metric(server, f"tensorbind_{n}_total", model="decoder") for n in ("rows", "runs"))
        with pytest.raises(InferenceServerException, match="must have under 1023 tokens"):
            list(example.complete(client, "word " * 2000))
        endless = example.complete(client, prompts[1], 1000)
        next(endless)
        endless.close()
        wait_until(lambda: not metric(server, "tensorbind_open_sequences"))
        assert metric(server, "tensorbind_rows_total", model="decoder") < rows + 500
    assert ["".join(pieces) for pieces in answers] == list(map(alone, prompts))
    assert len(answers[0]) == 12
    assert runs < rows


def test_the_command_ranks_and_writes_only_to_a_new_folder(tmp_path, capsys):
    example.main(["ranking", "bread", "A ferry.", "A crusty loaf."])
    assert capsys.readouterr().out.splitlines()[0].endswith("A crusty loaf.")
    example.main(["ranking", "--write", str(tmp_path / "new")])
    assert (tmp_path / "new/cross_encoder/model.onnx").is_file()
    with pytest.raises(FileExistsError):
        example.main(["ranking", "--write", str(tmp_path / "new")])
