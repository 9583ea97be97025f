"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research) as random ReLU features."""

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
UPPER_BODY_CLASSES = (0, 2, 4, 6)


def _idx_bytes(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)


def relu_features(features: int = 1000) -> tuple[np.ndarray, np.ndarray]:
    """Centred features with unit rows, and labels of -1 and 1, for the 60,000 training images."""
    pixels = _idx_bytes("train-images-idx3-ubyte.gz", 16).reshape(-1, 784) / np.float32(255)
    projection = np.random.default_rng(0).standard_normal((784, features), np.float32)
    X = np.maximum(pixels @ projection, 0)
    X -= X.mean(axis=0)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    classes = _idx_bytes("train-labels-idx1-ubyte.gz", 8)
    return X, np.where(np.isin(classes, UPPER_BODY_CLASSES), 1, -1)
