import os

import pytest

from snugfit import Dataset, InputError, clear_cache
from snugfit.data import cache, converting
from tests.helpers import read_all
from tests.platforms import posix_only


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files parsed so far."""
    names, convert = [], converting.convert_libsvm

    def recording(paths, *rest):
        names.append(paths[0].path.name)
        convert(paths, *rest)

    monkeypatch.setattr(converting, "convert_libsvm", recording)
    return names


def _value_in(path):
    return read_all(Dataset(path))[0][0, 0]


def _file(tmp_path, name):
    (tmp_path / name).write_text("1 1:5\n")
    return tmp_path / name


def test_an_unchanged_file_is_parsed_once_until_the_cache_is_cleared(tmp_path, parsed):
    path = _file(tmp_path, "a")
    assert [_value_in(path), _value_in(path), parsed] == [5, 5, ["a"]]
    assert clear_cache() > 0
    assert cache.cache_size() == 0
    assert [_value_in(path), parsed] == [5, ["a", "a"]]


@posix_only
def test_a_change_that_keeps_size_and_date_is_seen(tmp_path, cache_folder):
    path = tmp_path / "a"
    for value in range(1, 10):
        path.write_text(f"1 1:{value}\n")
        os.utime(path, (1, 1))
        assert _value_in(path) == value
    assert len(list(cache_folder.rglob("*.store"))) == 1


def test_a_change_during_the_parse_is_refused(tmp_path, monkeypatch):
    path, convert = _file(tmp_path, "a"), converting.convert_libsvm
    monkeypatch.setattr(
        converting, "convert_libsvm", lambda *a: (convert(*a), path.write_text("0"))
    )
    with pytest.raises(InputError, match="changed while it was read"):
        _value_in(path)
    assert cache.cache_size() == 0


def test_the_least_recently_used_store_goes_first(tmp_path, parsed, monkeypatch):
    a, b, c = (_file(tmp_path, name) for name in "abc")
    _value_in(a)
    limit = 2 * cache.cache_size()
    monkeypatch.setenv("SNUGFIT_CACHE_SIZE", str(limit))
    for path in (b, a, c, a, b):
        _value_in(path)
        assert cache.cache_size() <= limit
    assert parsed == ["a", "b", "c", "b"]


def test_a_store_larger_than_the_cache_is_used_and_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_SIZE", "0")
    assert _value_in(_file(tmp_path, "a")) == 5
    assert cache.cache_size() == 0


def test_a_truncated_entry_is_made_again(tmp_path, cache_folder):
    path = _file(tmp_path, "a")
    _value_in(path)
    os.truncate(next(cache_folder.rglob("*.store")), 30)
    assert _value_in(path) == 5


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(_file(tmp_path, "not-a-folder")))
    with pytest.raises(InputError, match="SNUGFIT_CACHE_DIR"):
        _value_in(_file(tmp_path, "a"))
