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
