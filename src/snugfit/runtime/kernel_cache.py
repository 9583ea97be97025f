"""Numba's disk cache, made optional: Numba itself fails where it cannot write."""

import functools
import hashlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core import caching
from numba.core.runtime import rtsys

_PACKAGE = Path(__file__).parents[1]
_MARKS_OF_KERNELS = b"@kernel", b"@inlined", b"@exact", b"@shared_formula", b"def step("


@functools.cache
def sources_digest() -> str:
    """Changes with any source file that can end up in compiled code."""
    digest = hashlib.sha256(Path(__file__).with_name("kernels.py").read_bytes())
    for path in sorted(_PACKAGE.rglob("*.py")):
        source = path.read_bytes()
        if any(mark in source for mark in _MARKS_OF_KERNELS):
            digest.update(source)
    return digest.hexdigest()[:12]


def cached_kernels() -> tuple[Path, int]:
    """The cache's folder, and how many kernels it has of this source and this Python."""
    folder = Path(KernelCache(cached_kernels).cache_path)
    root = _PACKAGE if folder.name == "__pycache__" else folder.parent
    python = f"py{sys.version_info.major}{sys.version_info.minor}"
    return root, len(list(root.rglob(f"*_{sources_digest()}-*.{python}*.nbi")))


def _read_only(locator: type) -> type:
    return type(f"ReadOnly{locator.__name__}", (locator,), {"ensure_cache_path": lambda _: None})


class _Folders(caching.CompileResultCacheImpl):
    """If none can be written, NUMBA_CACHE_DIR or the package's own may still have kernels."""

    _usual = caching.CompileResultCacheImpl._locator_classes
    _locator_classes = (*_usual, *map(_read_only, _usual[:2]))


class KernelCache(caching.FunctionCache):
    _impl_class = _Folders

    def has(self, signature: Any, context: Any) -> bool:
        with suppress(OSError):
            return self._index_key(signature, context.codegen()) in self._cache_file._load_index()
        return False

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own would import all of its compiler, most of which cached code does not need.
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):  # the next run compiles again
            super().save_overload(*arguments)
