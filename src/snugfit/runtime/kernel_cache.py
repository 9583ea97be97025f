"""Numba's disk cache, made optional: Numba itself fails where it cannot write."""

from contextlib import suppress
from typing import Any

from numba.core import caching
from numba.core.runtime import rtsys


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
