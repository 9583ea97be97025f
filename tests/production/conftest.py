import os
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest


@pytest.fixture
def quiet():
    """For new data that has drifted on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "In .* of the rows|The exported model takes|.*: In ")
        yield


@pytest.fixture(scope="session")
def postgres():
    """A connection to a server of its own, which listens only on a socket in its folder."""
    if os.name == "nt":
        pytest.skip("the server would listen on a Unix socket")
    import psycopg

    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    path = os.pathsep.join([*map(str, debians), os.environ["PATH"]])
    if not (initdb := shutil.which("initdb", path=path)):
        pytest.skip("PostgreSQL's initdb is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root

    def call(program, *arguments):
        command = [Path(initdb).resolve().with_name(program), "-D", f"{folder}/data", *arguments]
        subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        call("initdb", "-U", "tester", "-E", "UTF8", "--no-locale", "--no-sync")
        call("pg_ctl", "-o", f"-h '' -k {folder} -F", "-l", f"{folder}/log", "-w", "start")
        try:
            with psycopg.connect(host=folder, user="tester", dbname="postgres") as connection:
                connection.autocommit = True
                yield connection
        finally:
            call("pg_ctl", "-m", "immediate", "stop")
