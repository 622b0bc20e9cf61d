import wave

import numpy as np
import pytest
import soundfile
from PIL import Image

from runner import dataset, readers
from runner.errors import DataError, SettingError

SAMPLES = np.array([0, 1000, -32768, 32767], np.int16)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(reader, name):
    return reader.from_line(name)


def test_npy_files_are_joined():
    np.save("a", np.arange(4).reshape(2, 2))
    np.save("b", [[4, 5]])
    np.save("c", [6])
    assert np.array_equal(list(readers.single_tensor(["a.npy", "b.npy"])), [[0, 1], [2, 3], [4, 5]])
    with pytest.raises(SettingError, match="shape"):
        list(readers.single_tensor(["a.npy", "c.npy"]))


def test_listed_arrays():
    np.savez("a", np.eye(2), other=np.ones(3))
    assert np.array_equal(read(readers.from_file_list(".", [2, 2], ".npz"), "a"), np.eye(2))
    assert read(readers.from_file_list(".", [3], default_tensor_name="other"), "a.npz").sum() == 3
    with pytest.raises(SettingError, match=r"has shape \[2, 2\]"):
        read(readers.from_file_list(".", [4]), "a.npz")


def test_audio_has_one_scale_in_every_format():
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(SAMPLES.tobytes())
    soundfile.write("b.sph", SAMPLES, 8000, format="NIST")
    soundfile.write("c.wav", SAMPLES / 32768, 8000, subtype="FLOAT")
    for name in "a.wav", "b.sph", "c.wav":
        audio = read(readers.audio_reader(audio_format=name[2:]), name)
        assert (audio.rate, audio.data.tolist()) == (8000, SAMPLES.tolist())
    with pytest.raises(SettingError, match="is sph"):
        read(readers.audio_reader(audio_format="wav"), "b.sph")


def test_images_are_cropped_at_the_centre_and_padded_at_the_end():
    Image.fromarray(np.array([[1, 2, 3, 4]], np.uint8)).save("a.png")
    assert read(readers.image_reader(2, 2, mode="F"), "a.png").tolist() == [[[2], [3]], [[0], [0]]]


@pytest.mark.parametrize(
    ("options", "filled"),
    [
        ({}, (2, 4)),
        ({"rescale_w": True}, (2, 8)),
        ({"rescale_w": True, "rescale_h": True}, (6, 8)),
        ({"rescale_w": True, "rescale_h": True, "keep_aspect_ratio": True}, (4, 8)),
        ({"rescale_h": True, "keep_aspect_ratio": True}, (6, 8)),
    ],
)
def test_rescaling(options, filled):
    Image.new("RGB", (4, 2), (9, 8, 7)).save("a.png")
    expected = np.zeros((6, 8, 3))
    expected[: filled[0], : filled[1]] = 9, 8, 7
    assert np.array_equal(read(readers.image_reader(8, 6, **options), "a.png"), expected)


def test_sixteen_bit_grey_is_not_saturated():
    Image.fromarray(np.array([[0, 25700, 65535]], np.uint16)).save("a.png")
    assert read(readers.image_reader(3, 1), "a.png")[0, :, 0] == pytest.approx([0, 100, 255], abs=1)


def test_imagenet_images_are_scaled_to_fill_the_target():
    Image.new("L", (3, 2), 255).save("a.png")
    assert np.array_equal(
        read(readers.imagenet_reader(".", 8, 6, zero_one_normalization=True), "a.png"),
        np.ones((6, 8, 3)),
    )
    pixels = read(readers.imagenet_reader(".", vgg_normalization=True), "a.png")
    assert pixels[-1, -1] == pytest.approx([131.32, 138.221, 151.061])


@pytest.mark.parametrize(
    "reader",
    [readers.audio_reader(), readers.image_reader(2, 2), readers.from_file_list("", [1])],
)
def test_a_missing_file_is_found_on_loading_and_a_damaged_one_on_reading(folder, reader):
    (folder / "list").write_text("\ndamaged\n")
    with pytest.raises(SettingError, match=r"list:2.*no file 'damaged'"):
        dataset.load("d", ["s"], [("list", reader)])
    (folder / "damaged").write_text("text")
    data = dataset.load("d", ["s"], [("list", reader)])
    assert (len(data), data.fingerprint("s")) == (1, None)
    with pytest.raises(DataError, match=r"list:2.*unreadable"):
        next(data.get_series("s"))


@pytest.mark.parametrize(
    "subtype",
    ["PCM_U8", "PCM_24", "PCM_32", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM", "GSM610", "G721_32"],
)
def test_every_kind_of_wav_gives_the_tone_back(subtype):
    tone = np.sin(np.arange(1600) / 5) / 2
    soundfile.write("a.wav", tone, 8000, subtype)
    data = read(readers.audio_reader(), "a.wav").data
    # Lossy codecs take some samples to adapt, and fill their last block.
    assert np.abs(data[400:1600] / 2**15 - tone[400:]).mean() < 0.05


def _palette_image():
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([0, 0, 0, 100, 100, 100])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("a.png", Image.fromarray(np.array([[[0] * 4, [100, 100, 100, 255]]], np.uint8)), {}),
        ("a.png", Image.fromarray(np.array([[[0, 0], [0, 155]]], np.uint8)), {}),
        ("a.png", _palette_image(), {"transparency": 0}),
        ("a.gif", _palette_image(), {"transparency": 0}),
        ("a.png", _palette_image().convert("RGB"), {"transparency": (0, 0, 0)}),
        ("a.png", Image.fromarray(np.array([[300, 25700]], np.uint16)), {"transparency": 300}),
    ],
)
def test_what_is_transparent_is_white(name, image, options):
    image.save(name, **options)
    assert read(readers.image_reader(2, 1), name).tolist() == [[[255] * 3, [100] * 3]]
    assert read(readers.imagenet_reader("", 2, 1), name)[0, :, 0].tolist() == [255, 100]
    assert read(readers.image_reader(2, 1, mode="LA"), name)[0, 0, 1] == 0


def test_a_white_drawing_on_nothing_stays_visible():
    Image.fromarray(np.array([[[255, 0], [255, 255]]], np.uint8)).save("a.png")
    assert read(readers.image_reader(2, 1, mode="L"), "a.png").ravel().tolist() == [0, 255]


@pytest.mark.parametrize("mode", ["RGB", "L", "F"])
def test_deep_grey_has_one_scale_in_every_format(folder, mode):
    values = np.array([[0, 25700, 65535]], ">u2")
    Image.fromarray(values).save("a.tif")
    Image.fromarray(values.astype("<u2")).save("b.png")
    (folder / "c.pgm").write_bytes(b"P5 3 1 65535\n" + values.tobytes())
    (folder / "d.pgm").write_bytes(b"P2 3 1 1020\n0 400 1020\n")
    Image.fromarray(np.array([[0, 100, 255]], np.float32)).save("e.tif")
    for name in "a.tif", "b.png", "c.pgm", "d.pgm", "e.tif":
        assert read(readers.image_reader(3, 1, mode=mode), name)[0, :, 0].tolist() == [0, 100, 255]


def test_floats_are_scaled_and_numbers_with_no_scale_are_refused():
    Image.fromarray(np.array([[0, 0.2, 1]], np.float32)).save("a.tif")
    assert read(readers.image_reader(3, 1), "a.tif")[0, :, 0].tolist() == [0, 51, 255]
    Image.fromarray(np.array([[-1000, 3000]], np.int32)).save("b.tif")
    with pytest.raises(SettingError, match="from -1000 to 3000"):
        read(readers.image_reader(2, 1), "b.tif")


def test_cmyk_is_converted_and_a_rotated_photo_is_upright():
    Image.new("CMYK", (8, 8), (255, 0, 255, 0)).save("a.jpg")
    assert read(readers.image_reader(1, 1), "a.jpg").ravel() == pytest.approx([0, 255, 0], abs=2)
    exif = Image.Exif()
    exif[274] = 6  # The viewer must turn it clockwise.
    for name in "b.png", "b.tif":
        Image.fromarray(np.array([[1, 2]], np.uint8)).save(name, exif=exif)
        assert read(readers.image_reader(1, 2, mode="L"), name).ravel().tolist() == [1, 2]
