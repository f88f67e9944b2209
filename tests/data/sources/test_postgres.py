"""Reading from a real PostgreSQL server, which these tests start."""

import logging
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError

PROGRAMS = os.pathsep.join([*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]])
PASSWORD = "hunter2"
SETUP = """
CREATE TABLE stays (crp numeric(6, 3), stay interval, seen timestamptz, smoker boolean, y integer);
INSERT INTO stays VALUES
    (1.125, '1 day 12 hours', '2024-01-31 23:30+00', true, 0),
    (20, '6 hours', '2024-07-01 10:00+00', NULL, 1);
CREATE FUNCTION wipe() RETURNS integer AS 'DELETE FROM stays RETURNING 1' LANGUAGE sql;
"""

pytestmark = pytest.mark.skipif(not shutil.which("initdb", path=PROGRAMS), reason="needs PostgreSQL")


@pytest.fixture(scope="module")
def port():
    user = "nobody" if os.getuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as home, socket.socket() as free:
        if user:
            shutil.chown(home, user)

        def run(program, *arguments):
            command = [shutil.which(program, path=PROGRAMS), "-D", f"{home}/data", *arguments]
            subprocess.run(command, user=user, cwd=home, check=True, stdout=subprocess.DEVNULL)

        Path(home, "password").write_text(PASSWORD)
        Path(home, "password").chmod(0o644)
        run("initdb", "-U", "reader", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync")
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {home}")
        try:
            with psycopg.connect(f"postgresql://reader:{PASSWORD}@127.0.0.1:{port}/postgres") as database:
                database.execute(SETUP)
            yield port
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def read(tmp_path, port):
    def read(query, login=f"reader:{PASSWORD}"):
        source = f"postgresql://{login}@127.0.0.1:{port}/postgres"
        (tmp_path / "site.toml").write_text(f'[a]\nsource = "{source}"\nquery = "{query}"\ntime_zone = "CET"')
        return read_data(tmp_path / "site.toml", DataSpec(label="y", dates=["seen"]))

    return read


def test_typed_columns_come_through(read, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    raw = read("SELECT * FROM stays WHERE 'a' LIKE '%' ORDER BY y;", login="reader")
    assert raw.numbers("crp").tolist() == [1.125, 20] and raw.numbers("stay").tolist() == [1.5, 0.25]
    assert raw.numbers("seen (hour)").tolist() == [0.5, 12] and raw.column("smoker").tolist() == ["true", ""]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM stays RETURNING *",
        "WITH gone AS (DELETE FROM stays RETURNING *) SELECT * FROM gone",
        "SELECT wipe() AS y",
        "SELECT 1; COMMIT; DELETE FROM stays; COMMIT",
    ],
)
def test_nothing_is_written_even_by_an_account_that_may(read, query):
    with pytest.raises(InputError, match="the database says"):
        read(query)
    assert len(read("SELECT * FROM stays")) == 2


@pytest.mark.parametrize("password", ["wrong-secret", "wrong%secret", "wrong@secret", "wrong/secret"])
def test_no_message_or_log_holds_a_password(read, caplog, password):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(InputError, match=r"authentication failed|percent-encode") as refusal:
        read("SELECT * FROM stays", login=f"reader:{password}")
    assert "secret" not in f"{refusal.value} {refusal.value.public} {caplog.text}"
    assert refusal.value.__cause__ is None
