import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from tynx.utils import data


def whole(dataset):
    return [field.numpy() for field in next(iter(data.DataLoader(dataset, len(dataset))))]


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_idx(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) * 11
    images, labels = tmp_path / "images.gz", tmp_path / "labels"
    images.write_bytes(gzip.compress(idx(pixels)))
    labels.write_bytes(idx(np.array([7, 1], np.uint8)))
    dataset = data.IDXDataset(images, labels)
    x, y = whole(dataset)
    np.testing.assert_allclose(x, pixels[:, None] / 255, rtol=1e-6)
    assert (x.dtype, y.dtype, y.tolist()) == ("float32", "int64", [7, 1])
    assert (dataset[1][0].shape, dataset[1][1].item()) == ((1, 3, 4), 1)
    with pytest.raises(ValueError, match="images and then integer labels"):
        data.IDXDataset(labels, images)
    for contents, message in [
        (idx(pixels)[:-1], "expected 40 bytes"),
        (gzip.compress(idx(pixels))[:-9], "gzip archive is damaged"),
        (b"<html>", "HTML"),
        (idx(pixels[:1]), "same first size"),
    ]:
        images.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            data.IDXDataset(images, labels)


def test_npz(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=np.eye(3), y=np.arange(3), names=np.array([{}]), extra=np.ones(9))
    x, y = whole(data.NPZDataset(path, ["x", "y"]))
    assert (x.dtype, x.tolist(), y.tolist()) == ("float32", np.eye(3).tolist(), [0, 1, 2])
    for keys, message in [(["z"], "keys among"), (["x", "extra"], "keys="), (["names"], "pickle")]:
        with pytest.raises(ValueError, match=message):
            data.NPZDataset(path, keys)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"data\.npz"):
        data.NPZDataset(path)


def test_image_folder(tmp_path):
    for name in ("dog/more", "cat", ".ipynb_checkpoints"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGB", (8, 6), (255, 0, 51)).save(tmp_path / "cat/a.PNG")
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save(tmp_path / "cat/b.png")
    Image.fromarray(np.full((9, 3), 51 * 257, np.uint16)).save(tmp_path / "dog/more/c.png")
    for junk in ("cat/._a.png", "cat/Thumbs.db", "README.txt"):
        (tmp_path / junk).write_text("junk")
    dataset = data.ImageFolder(tmp_path, size=(4, 2), mean=0.5, std=[0.5, 0.5, 0.1])
    x, y = whole(dataset)
    assert (dataset.classes, y.tolist(), x.shape) == (["cat", "dog"], [0, 0, 1], (3, 3, 4, 2))
    np.testing.assert_allclose(x[..., 0, 0], [[1, -1, -3], [1, 1, 5], [-0.6, -0.6, -3]], atol=1e-5)
    assert data.ImageFolder(tmp_path, mode="L", classes=["dog", "owl", "cat"]).targets == [2, 2, 0]
    (tmp_path / "cat/a.PNG").write_text("not an image")
    with pytest.raises(ValueError, match=r"a\.PNG: cannot read"):
        dataset[0]
    with pytest.raises(FileNotFoundError, match="a folder for each class"):
        data.ImageFolder(tmp_path / "cat")


def test_a_photograph_is_turned_upright(tmp_path):
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a/x.jpg", exif=exif)
    assert data.ImageFolder(tmp_path, mode="L")[0][0].shape == (1, 8, 4)


def one_class(root, **images):
    (root / "a").mkdir()
    for name, values in images.items():
        Image.fromarray(values).save(root / "a" / name.replace("_", "."))
    return data.ImageFolder(root, mode="L")


RAMP = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [RAMP, RAMP * 255, (RAMP * 65535).astype(np.uint16)])
def test_an_image_deeper_than_a_byte_keeps_its_shades(tmp_path, values):
    dataset = one_class(tmp_path, x_tif=values)
    np.testing.assert_allclose(dataset[0][0].numpy()[0], RAMP, atol=2e-5)
    picture = dataset._picture(dataset.samples[0][0])
    np.testing.assert_array_equal(picture, (RAMP * 255).round())


@pytest.mark.parametrize("values", [RAMP - 1, RAMP * 3, RAMP * 900, RAMP * np.nan])
def test_floats_of_an_unknown_range_are_refused(tmp_path, values):
    with pytest.raises(ValueError, match=r"x\.tif: expected floats in \[0, 1\]"):
        one_class(tmp_path, x_tif=values)[0]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_bytes_in_a_deeper_file_are_said_to_be_black(tmp_path, dtype):
    with pytest.warns(UserWarning, match="nearly black"):
        one_class(tmp_path, x_tif=(RAMP * 255).astype(dtype))[0]


def test_no_photo_is_skipped_unsaid(tmp_path):
    grey = (RAMP * 255).astype(np.uint8)
    assert len(one_class(tmp_path, x_png=grey, y_avif=grey, z_jp2=grey)) == 3
    for name in ("a/phone.HEIC", "a/scan", "a/.shy.png", "a/notes.txt", "loose.jpg"):
        (tmp_path / name).write_bytes(b"?")
    pages = [Image.fromarray(grey)]
    pages[0].save(tmp_path / "a/pages.tif", save_all=True, append_images=pages)
    with pytest.warns(UserWarning) as caught:
        data.ImageFolder(tmp_path)[0]
    loose, skipped, frames = (str(each.message) for each in caught)
    assert "1 file ('loose.jpg')" in loose and "first of its 2 frames" in frames
    assert "3 files ('.shy.png', 'phone.HEIC', 'scan')" in skipped


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    for folder in ("set/cat", "set/dog", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / folder / "x.png")
    (tmp_path / "set/cat/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "set/cat")
    (tmp_path / "set/cat/up").symlink_to("..")
    assert data.ImageFolder(tmp_path / "set").targets == [0, 0, 1]


def test_splits_are_not_taken_for_classes_unsaid(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
        one_class(tmp_path / split, x_png=np.zeros((2, 2), np.uint8))
    with pytest.warns(UserWarning, match="look like splits"):
        data.ImageFolder(tmp_path)
