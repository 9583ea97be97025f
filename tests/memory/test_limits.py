import pytest

from snugfit import InputError
from snugfit.memory import meter
from snugfit.memory.limits import AUTO_SHARE, Limit, format_size, parse_size


@pytest.mark.parametrize(
    ("setting", "size"),
    [
        (123456, 123456),
        (2e9, 2 * 10**9),
        ("123456", 123456),
        ("2GB", 2 * 10**9),
        ("1.5 gb", 15 * 10**8),
        ("512MiB", 512 * 2**20),
        (" 512M ", 512 * 10**6),
    ],
)
def test_absolute_limits(setting, size):
    assert Limit.parse(setting) == Limit(size)


def test_relative_and_auto_limits_start_from_what_is_held(monkeypatch):
    monkeypatch.setattr(meter, "resident", lambda: 1000)
    monkeypatch.setattr(meter, "available", lambda: 10_000)
    assert Limit.parse("+500MB").ceiling == 500_001_000
    assert Limit.parse("Auto").ceiling == 1000 + AUTO_SHARE * 10_000


@pytest.mark.parametrize("setting", ["", "lots", "-5MB", "1,5GB", "50%", -1, None, float("nan")])
def test_what_is_not_a_size_is_refused(setting):
    with pytest.raises(InputError, match="not a size"):
        Limit.parse(setting)


@pytest.mark.parametrize("size", [0, 999, 10**6 + 1, 511_999_999, 12_345_678_901, 16_100_000_000])
def test_a_formatted_size_reads_back_as_no_less(size):
    assert size <= parse_size(format_size(size), "") <= size * 1.01 + 10**6


def test_processes_on_one_machine_share_what_auto_takes(monkeypatch):
    monkeypatch.setattr(meter, "resident", lambda: 100)
    monkeypatch.setattr(meter, "available", lambda: 8000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert Limit.parse("auto").ceiling == 100 + 1400
