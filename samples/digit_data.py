"""Loads images of digits: as stored, or as float32 rows in [0, 1] with int32 labels."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = tuple[NDArray[np.uint8], NDArray[np.uint8]]  # images and labels


class Split(NamedTuple):
    images: NDArray[np.float32]
    labels: NDArray[np.int32]


def _split(pixels: NDArray[Any], labels: NDArray[Any], white: int) -> Split:
    return Split(np.divide(pixels.reshape(len(pixels), -1), white, dtype=np.float32), labels.astype(np.int32))


def bundled_digits() -> tuple[Split, Split]:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), with a fifth held out."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    return _split(pixels[train], labels[train], 16), _split(pixels[test], labels[test], 16)


def idx_folder(folder: Path) -> tuple[Split, Split]:
    training, test = idx_pixels(folder)
    return _split(*training, 255), _split(*test, 255)


def idx_pixels(folder: Path) -> tuple[Pixels, Pixels]:
    """The training and test sets from a folder laid out as MNIST's is."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    splits, shapes = [], []
    for part in ("train", "(t10k|test)"):
        images_path, labels_path = _find(folder, f"{part}-images"), _find(folder, f"{part}-labels")
        images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
        if len(images) != len(labels):
            raise ValueError(
                f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels"
            )
        splits.append((images, labels))
        shapes.append(images.shape[1:])
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the training images in {folder} are {shapes[0]}, but the test images are {shapes[1]}"
        )
    return splits[0], splits[1]


def _find(folder: Path, stem: str) -> Path:
    # Unpacking tools spell the names in several ways, and data sets such as EMNIST add a prefix.
    pattern = re.compile(rf"(\w[\w-]*-)?{stem}[-.]idx\d[-.]ubyte(\.gz)?", re.IGNORECASE)
    matches = {path: pattern.fullmatch(path.name) for path in sorted(folder.iterdir()) if path.is_file()}
    found = {match[1]: path for path, match in matches.items() if match}
    if len(found) != 1:
        listed = ", ".join(path.name for path in found.values() or matches) or "no files"
        raise ValueError(f"{folder} must hold one {stem}-idx?-ubyte file, gzipped or not; it has {listed}")
    return found.popitem()[1]


def read_idx(path: Path, ndim: int) -> NDArray[np.uint8]:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):  # not by name: browsers unpack a download and leave it called .gz
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    header = 4 + 4 * ndim
    if data[:4] != bytes([0, 0, 8, ndim]) or len(data) < header:
        raise ValueError(f"{path} is not an IDX file of unsigned bytes in {ndim} dimension(s)")
    shape = struct.unpack(f">{ndim}I", data[4:header])
    if len(data) - header != math.prod(shape):
        raise ValueError(
            f"{path} is truncated or damaged: shape {shape}, but {len(data) - header} bytes of data"
        )
    if not math.prod(shape):
        raise ValueError(f"{path} is empty")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
