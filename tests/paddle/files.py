"""The test models, and what Paddle itself made of them."""

from pathlib import Path

import numpy as np

from tensorbind import paddle as inference

PROGRAMS = Path(__file__).with_name("programs")
FIXTURES = Path(__file__).with_name("fixtures")
PDMODELS = FIXTURES / "pdmodel"
JSON_MODELS = FIXTURES / "json"

# The first input that programs/models.py gives the dense model.
DENSE_INPUT = np.random.default_rng(0).normal(size=(1, 4)).astype(np.float32)


def config_of(name):
    return inference.Config(PDMODELS, name)


def run(predictor, data):
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(data)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def assert_is_the_dense_model(config):
    with np.load(PDMODELS / "results.npz") as paddles:
        expected = paddles["dense run 0 output 0"]
    np.testing.assert_allclose(run(inference.create_predictor(config), DENSE_INPUT), expected, atol=1e-6)


def assert_same_results(found_file, wanted_file):
    with np.load(found_file) as found, np.load(wanted_file) as wanted:
        assert list(found) == list(wanted)
        for name, values in wanted.items():
            if values.dtype.kind == "U":
                assert found[name].tolist() == values.tolist(), name
            else:
                np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-4, err_msg=name, strict=True)
