"""Runs a script, or `-m snugfit`, in a Python that lacks what macOS or Windows lacks.

    python -m tests.without_linux -c CODE ARGUMENTS
    python -m tests.without_linux -m snugfit ARGUMENTS

Functions and constants are deleted from `os` and `mmap`, for every package. `fcntl` cannot be
imported at all. On Linux, psutil needs `resource` and PyTorch needs `os.register_at_fork`, so only
snugfit is refused those two. If snugfit opens /proc or /sys, or loads the C library, the process
ends.
"""

import builtins
import mmap
import os
import runpy
import sys
import warnings

_GONE = "pread preadv pwrite pwritev posix_fadvise posix_fallocate memfd_create sched_getaffinity"
_AT_FORK = getattr(os, "register_at_fork", None)


def _is_snugfit(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0] == "snugfit"


def _import(name, *others, usual=builtins.__import__, **options):
    if name == "resource" and _is_snugfit(sys._getframe(1)):
        raise ModuleNotFoundError(name)
    return usual(name, *others, **options)


def _attribute_of_os(name):
    if name == "register_at_fork" and _AT_FORK and not _is_snugfit(sys._getframe(1)):
        return _AT_FORK
    raise AttributeError(f"module 'os' has no attribute {name!r}")


def _audit(event, arguments):
    if event == "open":
        is_banned = str(arguments[0]).startswith(("/proc", "/sys"))
    else:
        is_banned = event == "ctypes.dlopen" and arguments[0] is None
    if is_banned:
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if _is_snugfit(frame):  # an exception could be suppressed
            print(f"snugfit has used {event} on {arguments[0]}", file=sys.stderr, flush=True)
            os._exit(70)


def take_away():
    assert "snugfit" not in sys.modules
    os.environ["SNUGFIT_PORTABLE"] = "1"
    for name in [*_GONE.split(), "register_at_fork"]:
        vars(os).pop(name, None)
    os.__getattr__ = _attribute_of_os
    for name in [name for name in vars(mmap) if name.startswith("MADV_")]:
        delattr(mmap, name)
    sys.modules["fcntl"] = None
    builtins.__import__ = _import
    sys.addaudithook(_audit)
    warnings.filterwarnings("ignore", "only soft file lock")  # filelock's, without fcntl


if __name__ == "__main__":
    take_away()
    option, target, *rest = sys.argv[1:]
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(target, run_name="__main__")
    else:
        exec(target, {"__name__": "__main__"})
