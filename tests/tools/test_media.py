"""Pictures and sound as inputs."""

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import tensorbind as tb
from tensorbind.tools import Inputs, run_model
from tensorbind.tools.files import media
from tests.tools import zoo

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
SAMPLES = np.int16([-32768, -1000, 0, 1, 32767])
HWC = "uint8[h, w, 3]"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.png")
    soundfile.write("a.wav", SAMPLES, 16000)


def read(name, declared, given=None, **options):
    config = tb.Config(zoo.identity(declared), threads=1, inputs={"x": given} if given else {})
    return run_model(config, Inputs(files=[name], **options)).arrays["y"]


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP"])
def test_a_picture_is_known_by_its_content(kind):
    Image.fromarray(PIXELS).save("b.jpg", kind, lossless=True)
    assert_array_equal(read("b.jpg", HWC), PIXELS)


def test_a_picture_takes_the_layout_and_scaling_that_are_declared():
    assert_array_equal(read("a.png", "uint8[n, 3, h, w]")[0], PIXELS.transpose(2, 0, 1))
    assert_array_equal(read("a.png", "uint8[1, h, w, 1]")[0, ..., 0], Image.fromarray(PIXELS).convert("L"))
    assert_array_equal(read("a.png", HWC, bgr=True), PIXELS[..., ::-1])
    camera = {"dtype": "uint8", "layout": "NHWC", "scale": 1 / 255}
    assert_allclose(read("a.png", "float[n, 3, h, w]", camera)[0], PIXELS.transpose(2, 0, 1) / 255, atol=1e-6)
    assert read("a.png", "float[n, 3, 9, 9]", camera | {"letterbox": True}).shape == (1, 3, 9, 9)


def test_a_picture_is_read_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(PIXELS).save("turned.png", exif=turned)
    assert_array_equal(read("turned.png", HWC), np.rot90(PIXELS, -1))
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save("clear.png")
    assert read("clear.png", HWC).tolist() == [[[255] * 3]]
    Image.fromarray(PIXELS).quantize(64).save("palette.png")
    assert_array_equal(read("palette.png", HWC), PIXELS)
    Image.fromarray(np.uint16([[0, 0x8000, 0xFFFF]])).save("deep.png")
    assert read("deep.png", "uint8[h, w]").tolist() == [[0, 128, 255]]
    assert read("deep.png", "uint16[h, w]").tolist() == [[0, 0x8000, 0xFFFF]]


@pytest.mark.parametrize(("name", "subtype"), [("b.wav", "FLOAT"), ("b.wav", "PCM_24"), ("b.flac", "PCM_16")])
def test_sound_has_the_full_scale_of_the_inputs_type(name, subtype):
    soundfile.write(name, SAMPLES / 32768 if subtype == "FLOAT" else SAMPLES, 16000, subtype)
    assert_array_equal(read(name, "int16[t]"), SAMPLES)
    assert_array_equal(read(name, "float[n, t]"), [SAMPLES / 32768])
    assert_array_equal(read(name, "float[n, t]", {"dtype": "int16", "scale": 1 / 32768}), [SAMPLES / 32768])


def test_channels_are_mixed_or_kept_and_a_fixed_length_gives_chunks():
    soundfile.write("two.wav", np.int16([[2, 4], [10, 20], [0, 2]]), 8000)
    assert read("two.wav", "int16[1, t]").tolist() == [[3, 15, 1]]
    assert read("two.wav", "int16[n, 2, t]").tolist() == [[[2, 10, 0], [4, 20, 2]]]
    assert read("a.wav", "int16[1, 3]").tolist() == [[[-32768, -1000, 0]], [[1, 32767, 0]]]


def test_a_recording_of_another_rate_than_the_models_is_refused():
    model = zoo.parse("(float[t] x, int64 sr) => (float[t] y) { y = Neg(x) }")
    with pytest.raises(tb.ArgumentError, match="16000 samples a second, but 'sr' is 8000"):
        run_model(tb.Config(model), Inputs(files=["x=a.wav", "sr=8000"]))


@pytest.mark.parametrize(
    ("name", "declared", "given", "message"),
    [
        ("a.png", "float[n, 3, h, w]", None, "does not say how pixels are scaled"),
        ("a.png", "uint8[1, 3, 8, 8]", None, "5 pixels high and 7 wide. Set resize"),
        ("a.png", "uint8[n]", None, "Name them with model_layout"),
        ("film.gif", HWC, None, "several frames"),
        ("cut.png", HWC, None, "cannot be read as a picture"),
        ("cut.wav", "float[t]", None, "cannot be read as sound"),
        ("a.wav", "float[t]", {"scale": 1 / 32768}, "would scale again"),
        ("a.wav", "float[n, 80, t]", None, "Compute any features first"),
        ("a.wav", "uint8[t]", None, "is sound"),
    ],
)
def test_what_does_not_fit_is_named(name, declared, given, message, tmp_path):
    Image.fromarray(PIXELS).save("film.gif", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    for suffix, kept in (".png", 60), (".wav", 20):
        (tmp_path / f"cut{suffix}").write_bytes((tmp_path / f"a{suffix}").read_bytes()[:kept])
    with pytest.raises(tb.TensorbindError, match=message):
        read(name, declared, given)


@pytest.mark.parametrize(("name", "declared"), [("a.png", HWC), ("a.wav", "float[t]")])
def test_the_limits_and_the_missing_extra_are_named(name, declared, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    monkeypatch.setattr(media, "MAX_SAMPLES", 4)
    with pytest.raises(tb.ArgumentError, match="limit of"):
        read(name, declared)
    monkeypatch.setattr(media, "find_spec", lambda name: None)
    with pytest.raises(tb.MissingDependencyError, match=r"\[media\]"):
        read(name, declared)
