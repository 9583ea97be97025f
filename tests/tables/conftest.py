from contextlib import closing

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def orders():
    """A table with a column of each kind, and missing values."""
    rng, rows = np.random.default_rng(0), 400
    frame = pd.DataFrame(
        {
            "price": rng.lognormal(7, 1, rows).round(2) - 500,
            "item count": rng.integers(1, 9, rows),
            "city": rng.choice(["Paris", "São Paulo", "New York, NY", "Köln"], rows),
            "zip": rng.choice(["00123", "123", "0123", "98765"], rows),
            "placed": pd.Timestamp("2023-11-01")
            + pd.to_timedelta(rng.integers(0, 3000, rows), "h"),
            "note": [
                " ".join(rng.choice(["late", "gift", "box", "torn", "ok", "été"], 4))
                for _ in range(rows)
            ],
        }
    )
    scores = (
        frame["price"] / 1500 + (frame["city"] == "Paris") + 2 * frame["note"].str.contains("torn")
    )
    frame["returned"] = np.where(scores + rng.logistic(size=rows) > 2, "Yes", "No")
    for name in ("price", "city", "placed", "note"):
        frame[name] = frame[name].mask(rng.random(rows) < 0.05)
    return frame


@pytest.fixture
def web(tmp_path, monkeypatch):
    """It serves `tmp_path`."""
    from tests.tables.servers import web_server

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def s3(monkeypatch):
    """Its `put` copies a file into the bucket, and returns the URL."""
    import boto3

    from tests.tables.servers import s3_environment, s3_server

    with s3_server() as server:
        for name, value in s3_environment(server).items():
            monkeypatch.setenv(name, value)
        with closing(boto3.client("s3", endpoint_url=server.url)) as client:
            client.create_bucket(Bucket=(bucket := f"tables-{server.server_port}"))

            def put(path, key=None):
                client.put_object(Bucket=bucket, Key=key or path.name, Body=path.read_bytes())
                return f"s3://{bucket}/{key or path.name}"

            server.put, server.root = put, f"s3://{bucket}"
            yield server
