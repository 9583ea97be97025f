"""Every source gives, bit for bit, the model of a local file with the same types and rows."""

import gzip
import io
import sys
from pathlib import Path

import adbc_driver_sqlite.dbapi
import distributed
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import snugfit
from benchmarks import process
from benchmarks.cluster import NO_DASHBOARD
from snugfit import Dataset, InputError
from tests.helpers import command
from tests.platforms import posix_only
from tests.tables import large_sources
from tests.tables.servers import SECRET


@pytest.fixture(scope="module")
def frame(orders):
    rng, frame = np.random.default_rng(0), pd.concat([orders] * 8, ignore_index=True)
    late = np.where(frame.index < 2500, np.nan, rng.normal(size=len(frame)))
    return frame.assign(price=frame["price"] * rng.random(len(frame)), late=late)


@pytest.fixture
def local(frame, tmp_path):
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.set_axis(frame.index.to_numpy() % 9).to_parquet(
        tmp_path / "t.parquet", row_group_size=1500
    )
    frame.to_feather(tmp_path / "t.arrow")
    return tmp_path / "t.parquet"


def fit(source, **options):
    data = source if isinstance(source, Dataset) else Dataset(source, target="returned", **options)
    return snugfit.LogisticRegression(C=0.1, random_state=0).fit(data)


def assert_same_bits(model, expected):
    assert list(model.get_feature_names_out()) == list(expected.get_feature_names_out())
    assert model.coef_.tobytes() == expected.coef_.tobytes()
    assert model.intercept_.tobytes() == expected.intercept_.tobytes()


def _frames(path, rows=333):
    return (batch.to_pandas() for batch in pq.ParquetFile(path).iter_batches(rows))


def _hugging_face(path):
    import datasets

    return datasets.Dataset(pq.read_table(path))


SOURCES = {
    "reader": lambda path: pq.read_table(path).to_reader(77),
    "duckdb": lambda path: duckdb.read_parquet(str(path)),
    "duckdb's cursor": lambda path: duckdb.connect().execute("from read_parquet(?)", [str(path)]),
    "lazy frame": pl.scan_parquet,
    "dataset": pyarrow.dataset.dataset,
    "scanner": lambda path: pyarrow.dataset.dataset(path).scanner(batch_size=100),
    "hugging face": _hugging_face,
    "hugging face, streamed": lambda path: _hugging_face(path).to_iterable_dataset(),
    "function": lambda path: lambda: _frames(path),
    "generator": _frames,
    "list": lambda path: list(map(pl.from_pandas, _frames(path))),
    "columns in another order": lambda path: (
        x[x.columns[::-1]] if k % 2 else x for k, x in enumerate(_frames(path))
    ),
    "bytes": lambda path: io.BytesIO(path.read_bytes()),
    "function of a relation": lambda path: lambda: duckdb.read_parquet(str(path)),
    "text": lambda path: io.StringIO(path.with_suffix(".csv").read_text()),
    "unpacking": lambda path: gzip.open(io.BytesIO(gzip.compress(path.read_bytes()))),  # noqa: SIM115
    "csv": lambda path: path.with_suffix(".csv"),
    "arrow": lambda path: path.with_suffix(".arrow"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Arrow output on a DB-API result")
@pytest.mark.parametrize("name", SOURCES)
def test_a_source_gives_the_model_and_the_predictions_of_a_file(local, tmp_path, name):
    expected = fit(local)
    assert_same_bits(fit(SOURCES[name](local)), expected)
    snugfit.write_predictions(
        expected, Dataset(SOURCES[name](local)), out=tmp_path / "p.pq", keep="zip"
    )
    written = pd.read_parquet(tmp_path / "p.pq")
    assert list(written["zip"]) == list(pd.read_parquet(local)["zip"])
    np.testing.assert_allclose(written["probability"], expected.predict_proba(Dataset(local))[:, 1])


def test_a_database_cursor_can_be_split_and_scored_though_it_is_read_once(frame, tmp_path):
    table = pa.table(frame[["price", "city", "returned"]])
    pq.write_table(table, tmp_path / "t.parquet")
    with adbc_driver_sqlite.dbapi.connect() as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("orders", table)
        cursor.execute("select * from orders")
        rest, held_out = Dataset(cursor, target="returned").split(0.2)
        model = fit(rest)
        own_rest, own_held_out = Dataset(tmp_path / "t.parquet", target="returned").split(0.2)
        assert_same_bits(model, fit(own_rest))
        assert model.evaluate(held_out) == model.evaluate(own_held_out)
        model = fit(data := Dataset(cursor.execute("select * from orders"), target="returned"))
        snugfit.write_predictions(model, data, out=tmp_path / "p.csv")
        assert list(pd.read_csv(tmp_path / "p.csv")["prediction"]) == list(model.predict(frame))


@pytest.mark.parametrize("kind", ["chunks", "generator", "map", "reader"])
def test_a_second_try_never_fits_what_is_left_of_a_stream(local, monkeypatch, kind):
    monkeypatch.setattr("snugfit.data.encoding.sampling.SAMPLE_ROWS", 100)
    with pd.read_csv(local.with_suffix(".csv"), chunksize=100) as chunks:
        source = {
            "chunks": chunks,
            "generator": (each for each in chunks),
            "map": map(pd.DataFrame, chunks),
            "reader": pa.Table.from_batches(pq.read_table(local).to_batches(99) * 9).to_reader(),
        }[kind]
        with pytest.raises(InputError, match='column "city" holds'):
            fit(source, numeric="city")
        with pytest.raises(InputError, match="has been read in part"):
            fit(source)


@pytest.mark.parametrize("streamed", [False, True])
def test_hugging_faces_class_labels_go_by_their_names(streamed):
    import datasets

    def encoded(words):
        rows = datasets.Dataset.from_dict({"c": words, "y": words, "hidden": words})
        rows = rows.class_encode_column("c").class_encode_column("y")
        if streamed:
            return Dataset(rows.remove_columns("hidden").to_iterable_dataset(), target="y")
        return Dataset(rows.with_format("numpy", columns=["c", "y"]), target="y")

    model = snugfit.LogisticRegression().fit(data := encoded(["a", "b", "c"] * 9))
    assert list(model.get_feature_names_out()) == ["c=a", "c=b", "c=c", "c is missing"]
    assert (list(model.classes_), model.score(encoded(["b", "c"]))) == (["a", "b", "c"], 1)
    if not streamed:
        with pytest.raises(InputError, match="has a transform"):
            fit(data.source.with_transform(dict))


def test_an_open_text_file_is_decoded_once(frame, local):
    frame.to_csv(path := local.with_name("old.csv"), index=False, encoding="cp1252")
    with path.open(encoding="cp1252") as file:
        assert_same_bits(fit(file, encoding="cp1252"), fit(local))


@pytest.mark.parametrize("mark", "/?#")
def test_a_password_that_is_not_encoded_is_refused_unseen(mark):
    url = f"http://me:{SECRET}{mark}{SECRET}@127.0.0.1:9/t.csv"
    for data in (Dataset(url, target="y"), Dataset(Path(url), target="y")):
        with pytest.raises(InputError, match=r"127.0.0.1:9/t.csv is no valid URL") as caught:
            fit(data)
        assert SECRET not in f"{caught.value} {data}"


@pytest.mark.slow
def test_a_function_is_called_once_for_each_fit_however_late_a_column_starts(local):
    calls = []
    data = Dataset(lambda: calls.append(1) or _frames(local, 50), target="returned")
    assert "late" in fit(data).get_feature_names_out()
    assert len(calls) == 1
    fit(data)
    assert len(calls) == 2


def test_a_stream_that_breaks_off_is_an_error_and_its_rest_is_never_fitted(local, cache_folder):
    frames = iter([*_frames(local, 1000)])

    class Breaking:
        def __iter__(self):
            return self

        def __next__(self):
            if (frame := next(frames)).equals(third):
                raise ConnectionError("the line is down")
            return frame

    third = [*_frames(local, 1000)][2]
    data = Dataset(Breaking(), target="returned")
    with pytest.raises(InputError, match=r"broke off after 2,000 rows: the line is down"):
        fit(data)
    with pytest.raises(InputError, match="cannot be read again"):
        fit(data)
    assert not [path for path in cache_folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="zip"), 'from row 101, has no column "zip"'),
        (lambda frame: frame.assign(new=1), 'the column "new" from row 101 on'),
        (lambda frame: frame.to_numpy(), "yields ndarray"),
    ],
)
def test_a_streams_frames_must_agree(frame, change, message):
    with pytest.raises(InputError, match=message):
        fit(iter([frame[:100], change(frame[100:])]))


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".arrow"])
@pytest.mark.parametrize("server", ["s3", "web", "web without ranges"])
def test_a_url_gives_the_model_of_the_file(local, request, server, suffix):
    path, found = local.with_suffix(suffix), request.getfixturevalue(server.split()[0])
    found.ranges = server == "web"
    assert_same_bits(
        fit(found.put(path) if server == "s3" else f"{found.url}/{path.name}"), fit(local)
    )


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["/shop", "/shop/", "/shop/*/*.parquet", "/**/*.parquet"])
def test_a_bucket_has_folders_globs_and_partitions(frame, s3, tmp_path, pattern):
    pq.write_to_dataset(pa.table(frame), tmp_path / "shop", partition_cols=["zip"])
    (tmp_path / "shop" / "_SUCCESS").write_text("done")
    for path in filter(lambda each: each.is_file(), tmp_path.rglob("*")):
        s3.put(path, str(path.relative_to(tmp_path)))
    assert_same_bits(fit(s3.root + pattern), fit(tmp_path / "shop"))


def test_only_the_wanted_columns_of_remote_parquet_are_fetched(frame, web, tmp_path):
    bulk = [np.random.default_rng(k).bytes(300).hex() for k in range(len(frame))]
    frame.assign(bulk=bulk).to_parquet(path := tmp_path / "t.parquet")
    fit(f"{web.url}/t.parquet", ignore="bulk")
    first_bytes = path.stat().st_size  # the server counts the answer that the client hangs up on
    assert web.sent - first_bytes < path.stat().st_size / 4


@pytest.mark.parametrize("server", ["s3", "web"])
def test_the_cache_serves_a_url_until_its_content_changes(
    frame, request, tmp_path, cache_folder, server
):
    found, path = request.getfixturevalue(server), tmp_path / "t.csv"

    def publish(rows):
        rows.to_csv(path, index=False)
        return found.put(path) if server == "s3" else f"{found.url}/t.csv"

    data = Dataset(publish(frame), target="returned")
    fit(data)
    (stored,) = (each.stat().st_ino for each in cache_folder.rglob("*.store"))
    fit(data)
    assert [each.stat().st_ino for each in cache_folder.rglob("*.store")] == [stored]
    publish(
        flipped := frame.assign(returned=frame["returned"].to_numpy()[::-1])
    )  # of the same size
    assert_same_bits(fit(data), fit(flipped))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("server", ["s3", "web"])
def test_a_connection_that_is_cut_is_an_error_and_leaves_nothing(
    frame, request, tmp_path, cache_folder, server, suffix
):
    found, path = request.getfixturevalue(server), tmp_path / f"t{suffix}"
    large = pd.concat([frame] * 25).assign(noise=np.random.default_rng(0).random(25 * len(frame)))
    large.to_csv(path, index=False) if suffix == ".csv" else large.to_parquet(
        path, row_group_size=9000
    )
    url = found.put(path) if server == "s3" else f"{found.url}/{path.name}"
    # At the end of a line, where nothing but the length tells that there is more.
    found.cut_at = path.read_bytes().index(b"\n", path.stat().st_size * 3 // 4) + 1
    with pytest.raises(InputError, match=f"{path.name} cannot be read"):
        fit(url)
    assert not [each for each in cache_folder.rglob("*") if each.is_file()]
    found.cut_at = 0
    assert fit(url).report_.rows == len(large)


@pytest.mark.parametrize("place", ["password", "query", "bucket"])
def test_credentials_reach_no_file_and_no_message(local, web, s3, tmp_path, cache_folder, place):
    url = {
        "password": f"{web.url}/t.csv".replace("//", f"//me:{SECRET}@"),
        "query": f"{web.url}/t.csv?signature={SECRET}",
        "bucket": s3.put(local.with_suffix(".csv")).replace("//", f"//dummy:{SECRET}@"),
    }[place]
    outputs = [
        "--out",
        tmp_path / "m",
        "--report",
        tmp_path / "r.html",
        "--checkpoint",
        tmp_path / "c",
    ]
    runs = [
        command("train", url, "--target", "returned", *outputs).checked(),
        command("convert", url, "--target", "returned", "--out", tmp_path / "s").checked(),
        command("train", url, "--target", "absent", *outputs),
        command("train", url.replace("t.csv", "absent.csv"), "--target", "returned", *outputs),
    ]
    assert [each.status > 0 for each in runs] == [False, False, True, True]
    assert "absent.csv" in runs[-1].stderr
    assert SECRET not in repr([runs, Dataset(url)])
    for path in (*tmp_path.rglob("*"), *cache_folder.rglob("*")):
        assert SECRET not in path.name
        assert path.is_dir() or SECRET.encode() not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("server", ["s3", "web"])
def test_workers_read_urls_themselves(frame, request, tmp_path, server):
    found, paths = request.getfixturevalue(server), [tmp_path / "a.csv", tmp_path / "b.parquet"]
    frame[:1500].to_csv(paths[0], index=False)
    frame[1500:].to_parquet(paths[1])
    urls = [found.put(x) if server == "s3" else f"{found.url}/{x.name}" for x in paths]
    with distributed.Client(
        n_workers=2, threads_per_worker=1, memory_limit=0, **NO_DASHBOARD
    ) as client:
        model = fit(urls, client=client)
        assert model.report_.bytes_moved["from_workers"] > 0
        assert_same_bits(model, fit(paths, client=client))
        found.cut_at = paths[1].stat().st_size // 2
        with pytest.raises(InputError, match="cannot be read"):
            fit(urls, client=client)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    large_sources.write(folder)
    yield folder
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture(scope="module")
def expected_digest(large):
    return _fit_in_a_process("parquet", large).stdout


def _in_parts(path, folder):
    with path.open("rb") as file:
        header = file.readline()
        while rows := file.read(30 * 10**6) + file.readline():
            (part := folder / "part").write_bytes(header + rows)
            yield part


def _fit_in_a_process(name, where):
    ran = process.run(sys.executable, "-m", large_sources.__name__, name, where).checked()
    assert ran.peak <= large_sources.LIMIT
    return ran


@pytest.mark.thorough
@pytest.mark.parametrize("name", sorted(large_sources.SOURCES.keys() - {"parquet", "url"}))
def test_a_source_of_four_times_the_limit_keeps_to_it(large, expected_digest, name):
    assert (large / "t.csv").stat().st_size >= 4 * large_sources.LIMIT
    assert _fit_in_a_process(name, large).stdout == expected_digest


@pytest.mark.thorough
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("server", ["s3", "web"])
@posix_only
def test_a_url_of_four_times_the_limit_keeps_to_it(
    large, expected_digest, request, tmp_path, server, suffix
):
    found, path = request.getfixturevalue(server), large / f"t.{suffix}"
    (tmp_path / path.name).symlink_to(path)
    url = f"{found.url}/{path.name}"
    if server == "s3":
        # moto reads a whole object for each range of it, so the text goes into many.
        for number, part in enumerate(_in_parts(path, tmp_path) if suffix == "csv" else [path]):
            found.put(part, f"{number:03}.{suffix}")
        url = found.root
    assert _fit_in_a_process("url", url).stdout == expected_digest
