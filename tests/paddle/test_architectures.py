"""The models that people run load from the table alone, and give Paddle's results."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorbind import paddle as inference
from tensorbind.paddle.conversion import files
from tensorbind.paddle.conversion.checking import difference, run
from tensorbind.paddle.conversion.reference import Data, run_on_paddle
from tests.paddle import peers
from tests.paddle.files import PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PADDLES = {"pdmodel": peers.paddle_2, "json": peers.paddle}
DETECTORS = {
    "ppyoloe": ["scale_factor"],
    "picodet": ["scale_factor"],
    "faster_rcnn": ["im_shape", "scale_factor"],
}
NAMES = ["resnet", "mobilenet_v1", "mobilenet_v2", "mobilenet_v3", "lcnet", "liteseg", "ernie", *DETECTORS]
OCR = {
    "ch_PP-OCRv4_det_infer": [(64, 96), (160, 128)],
    "ch_PP-OCRv4_rec_infer": [(48, 96), (48, 200)],
    "*_cls_*": [(48, 192), (48, 96)],
}


def samples(name):
    """At two shapes and two batch sizes."""
    random, made = np.random.default_rng(0), []
    for rows, sizes in itertools.product((1, 2), OCR.get(name, [(64, 64), (128, 192)])):
        pictures = random.uniform(-1, 1, (rows, 3, *sizes)).astype("f")
        if name == "ernie":
            ids = random.integers(1, 100, (rows, sizes[1] // 8))
            ids[-1, -3:] = 0
            arrays = {"input_ids": ids, "token_type_ids": ids % 2}
        elif name in DETECTORS:
            beside = {
                "im_shape": np.tile(sizes, (rows, 1)),
                "scale_factor": random.uniform(0.5, 2, (rows, 2)),
            }
            arrays = {"image": pictures} | {key: beside[key].astype("f") for key in DETECTORS[name]}
        else:
            arrays = {"x": pictures}
        made.append({key: Data(array) for key, array in arrays.items()})
    return made


def on_paddle(paths):
    """For each name, the model's files and Paddle's results."""
    jobs = [(files.read(*each), samples(name)) for name, each in paths.items()]
    results = run_on_paddle(peers.paddle(), next(iter(paths.values()))[0].suffix, jobs)
    return dict(zip(paths, zip(paths.values(), results, strict=True), strict=True))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in PADDLES}

    def export(kind):
        peers.run(
            PADDLES[kind](), PROGRAMS / "architectures.py", folders[kind], PYTHONPATH=str(peers.toolkits())
        )
        return on_paddle({name: files.locate(folders[kind], name) for name in NAMES})

    with ThreadPoolExecutor() as threads:
        return dict(zip(PADDLES, threads.map(export, PADDLES), strict=True))


@pytest.fixture(scope="module")
def trained():
    return on_paddle({name: files.locate(next(peers.ocr_models().glob(name))) for name in OCR})


def assert_agrees(name, paths, results):
    assert inference.convert(*paths).unverified == []
    predictor = inference.create_predictor(inference.Config(*paths))
    for sample, expected in zip(samples(name), results, strict=True):
        assert not isinstance(expected, str), expected
        found = run(predictor, sample)
        assert {key: difference(expected[key], found[key], False) for key in found} == dict.fromkeys(expected)
        first = next(iter(expected.values())).array
        assert len(first) > (1 if name in DETECTORS else 0)
        assert first.max() > first.min()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", PADDLES)
def test_an_architecture_gives_paddles_results(exported, kind, name, cache):
    assert_agrees(name, *exported[kind][name])


@pytest.mark.parametrize("name", OCR)
def test_pp_ocr_gives_paddles_results(trained, name, cache):
    assert_agrees(name, *trained[name])


@pytest.mark.parametrize("kind", PADDLES)
def test_the_layers_of_paddle_nn_give_paddles_results(kind, tmp_path, request):
    peers.run(PADDLES[kind](), PROGRAMS / "layers.py", tmp_path)
    request.getfixturevalue("cache")  # Not sooner, as Paddle's environment is in the usual one.
    assert inference.convert(tmp_path).unverified == []
    predictor = inference.create_predictor(inference.Config(tmp_path))
    with np.load(tmp_path / "layers.npz") as arrays:
        for rows in (2, 3):
            found = run(
                predictor, {name: Data(arrays[f"{rows} in {name}"]) for name in predictor.get_input_names()}
            )
            keys = [key for key in arrays if key.startswith(f"{rows} out")]
            assert len(keys) > 100
            pairs = zip(keys, found.values(), strict=True)
            assert [key for key, ours in pairs if difference(Data(arrays[key]), ours, False)] == []
