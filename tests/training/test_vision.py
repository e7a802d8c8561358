"""Image transforms against Pillow and NumPy, on PIL images and on tensors."""

import colorsys
import gzip
import pickle
import struct

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import tynx
from tynx.utils.data import DataLoader, ImageFolder
from tynx.vision import datasets, models, utils
from tynx.vision import transforms as T

F = T.functional
PIXELS = np.random.default_rng(0).integers(40, 216, (12, 18, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)
KINDS = {"pil": lambda x: x, "floats": T.ToTensor(), "bytes": T.PILToTensor()}


def levels(image):
    if isinstance(image, tynx.Tensor):
        image = (image * (255 if image.is_floating_point() else 1)).permute(1, 2, 0)
    return np.atleast_3d(np.asarray(image)).astype(float)


def turned_hues(turn):
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in PIXELS.reshape(-1, 3).astype(float))
    return np.reshape([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv], PIXELS.shape)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.Resize(6), PICTURE.resize((9, 6), Image.BILINEAR)),
        (T.Resize((20, 7), Image.BICUBIC), PICTURE.resize((7, 20), Image.BICUBIC)),
        (T.Resize(10, max_size=12), PICTURE.resize((12, 8), Image.BILINEAR)),
        (T.CenterCrop((4, 8)), PIXELS[4:8, 5:13]),
        (T.CenterCrop(15), np.pad(PIXELS[:, 2:17], [(1, 2), (0, 0), (0, 0)])),
        (T.Pad((1, 2, 3, 4)), ImageOps.expand(PICTURE, (1, 2, 3, 4))),
        (T.Pad((1, 2), 0, "symmetric"), np.pad(PIXELS, [(2, 2), (1, 1), (0, 0)], "symmetric")),
        (T.RandomHorizontalFlip(1), PIXELS[:, ::-1]),
        (T.RandomApply([T.RandomVerticalFlip(1), T.RandomHorizontalFlip(0)], 1), PIXELS[::-1]),
        (T.RandomRotation((90, 90)), PICTURE.rotate(90)),
        (T.RandomResizedCrop((12, 6), (2, 2), (0.5, 0.5)), PIXELS[:, 6:12]),
        (T.Grayscale(), PICTURE.convert("L")),
        (T.RandomGrayscale(1), PICTURE.convert("L").convert("RGB")),
        (T.ColorJitter(brightness=(1.4, 1.4)), ImageEnhance.Brightness(PICTURE).enhance(1.4)),
        (T.ColorJitter(contrast=(0.5, 0.5)), ImageEnhance.Contrast(PICTURE).enhance(0.5)),
        (T.ColorJitter(saturation=(1.5, 1.5)), ImageEnhance.Color(PICTURE).enhance(1.5)),
        (T.ColorJitter(hue=(-0.3, -0.3)), turned_hues(-0.3)),
    ],
    ids=lambda value: repr(value)[:40] if callable(value) else "",
)
def test_values(transform, expected, kind):
    given = KINDS[kind](PICTURE)
    result = transform(given)
    assert isinstance(result, tynx.Tensor) == (kind != "pil")
    assert getattr(result, "dtype", None) == getattr(given, "dtype", None)
    # Pillow rounds to bytes between its passes.
    np.testing.assert_allclose(levels(result), levels(expected), atol=1.5)
    assert levels(result).shape == levels(expected).shape


def test_random_crops_reach_every_corner_and_follow_the_seed():
    image, crop = tynx.arange(12.0).view(1, 3, 4), T.RandomCrop(2)

    def corners():
        tynx.manual_seed(0)
        return [crop(image)[0, 0, 0].item() for _ in range(60)]

    assert set(corners()) == {0, 1, 2, 4, 5, 6}
    assert corners() == corners()
    assert T.RandomCrop(5, pad_if_needed=True)(image).shape == (1, 5, 5)


def test_erasing_takes_its_share_of_a_copy():
    image = tynx.ones(3, 8, 8)
    assert T.RandomErasing(1, (0.25, 0.25), (1, 1))(image).mean() == 0.75
    assert image.mean() == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T.Normalize(0.5, 0.5)(PICTURE), "ToTensor"),
        (lambda: T.Normalize((0, 0), 1)(tynx.ones(3, 2, 2)), "each channel"),
        (lambda: T.Resize(4)(PIXELS), "PIL image"),
        (lambda: T.RandomCrop(13)(PICTURE), "pad_if_needed"),
        (lambda: models.resnet18(weights="best"), "IMAGENET1K_V1, DEFAULT"),
        (lambda: datasets.MNIST("absent", download=True), "train-images-idx3-ubyte.gz"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        call()


@pytest.mark.parametrize("folder", [ImageFolder, datasets.ImageFolder])
def test_one_pipeline_serves_both_image_folders(tmp_path, folder):
    (tmp_path / "cat").mkdir()
    utils.save_image(F.to_tensor(PICTURE), tmp_path / "cat" / "a.png")
    pipeline = T.Compose([T.CenterCrop(4), T.ToTensor(), T.Normalize((0.5, 0.4, 0.3), 0.25)])
    ((images, labels),) = DataLoader(folder(tmp_path, pipeline))
    expected = (PIXELS[4:8, 7:11] / 255 - [0.5, 0.4, 0.3]) / 0.25
    np.testing.assert_allclose(images[0].permute(1, 2, 0), expected, atol=1e-6)
    assert labels.tolist() == [0]


def test_mnist(tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    images = struct.pack(">4I", 0x803, 2, 1, 2) + bytes([0, 51, 102, 255])
    (raw / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (raw / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 0x801, 2, 7, 3))
    digits = datasets.MNIST(tmp_path, train=False, transform=T.ToTensor())
    assert (len(digits), digits[1][1]) == (2, 3)
    np.testing.assert_allclose(digits[1][0], [[[0.4, 1]]])


def test_a_grid():
    grid = utils.make_grid(tynx.tensor([2.0, 4, 6]).view(3, 1, 1, 1), 2, 1, True, pad_value=9)
    assert grid.shape == (3, 5, 5)
    assert grid[2, 1::2].tolist() == [[9, 0, 9, 0.5, 9], [9, 1, 9, 9, 9]]


def test_a_resnet_has_its_published_size_and_takes_fake_data():
    model = models.resnet18()
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_689_512
    ((images, _),) = DataLoader(datasets.FakeData(2, (3, 32, 32), transform=T.ToTensor()), 2)
    assert model(images).shape == (2, 1000)


def test_weights_come_from_pytorchs_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(
        FileNotFoundError, match=r"save https.*vgg16-397923af\.pth as .*checkpoints"
    ):
        models.vgg16(pretrained=True)
    (folder := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    saved = models.resnet18()
    tynx.save(saved.state_dict(), folder / "resnet18-f37072fd.pth")
    assert tynx.equal(models.resnet18(weights="DEFAULT").fc.bias, saved.fc.bias)


def test_cifar_as_python_2_pickled_it(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(1, 3, 32, 32), dtype=np.uint8)
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
    dtype += b"J\xff\xff\xff\xff" * 2 + b"K\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array += b"(K\x01K\x01M\x00\x0c\x86" + dtype + b"\x89T\x00\x0c\x00\x00" + pixels.tobytes()
    batch = b"\x80\x02}(U\x04data" + array + b"tbU\x06labels]K\x01au."
    assert (pickle.loads(batch, encoding="latin-1")["data"] == pixels.ravel()).all()
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    (folder / "test_batch").write_bytes(batch)
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["plane", "car"]}, 2))
    photos = datasets.CIFAR10(tmp_path, train=False, transform=T.PILToTensor())
    assert (photos[0][0].tolist(), photos.classes[photos[0][1]]) == (pixels[0].tolist(), "car")
