"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research) as random ReLU features."""

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
UPPER_BODY_CLASSES = (0, 2, 4, 6)


def _idx_bytes(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)


def pixels_and_classes() -> tuple[np.ndarray, np.ndarray]:
    """Of the 60,000 training images."""
    pixels = _idx_bytes("train-images-idx3-ubyte.gz", 16).reshape(-1, 784) / np.float32(255)
    return pixels, _idx_bytes("train-labels-idx1-ubyte.gz", 8)


def generated_pixels_and_classes(rows: int = 60_000) -> tuple[np.ndarray, np.ndarray]:
    """For a machine without the images: ten overlapping classes, and a steep spectrum."""
    rng = np.random.default_rng(0)
    classes, sizes = rng.integers(10, size=rows), np.arange(1, 201) ** -0.8
    hidden = 0.7 * rng.normal(size=(10, 200))[classes] + rng.normal(size=(rows, 200))
    pixels = (hidden * sizes).astype(np.float32) @ rng.standard_normal((200, 784), np.float32)
    return (0.3 + pixels / 4).clip(0, 1), classes


def relu_features(
    features: int = 1000, rows: int = 60_000, images=pixels_and_classes
) -> tuple[np.ndarray, np.ndarray]:
    """Centred features, and labels of -1 and 1. Rows have norm 1, or columns if it is wide."""
    pixels, classes = (each[:rows] for each in images())
    projection = np.random.default_rng(0).standard_normal((784, features), np.float32)
    X = np.maximum(pixels @ projection, 0)
    X -= X.mean(axis=0)
    X /= np.maximum(np.linalg.norm(X, axis=int(rows > features), keepdims=True), 1e-30)
    return X, np.where(np.isin(classes, UPPER_BODY_CLASSES), 1, -1)
