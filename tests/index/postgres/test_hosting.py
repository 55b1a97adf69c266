"""TLS, narrow roles, replication and failover, against real servers."""

import contextlib
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from benchmarks.postgres import PASSWORD
from pipeline.core.errors import SetupError
from pipeline.index.contract import Unavailable
from pipeline.index.postgres.index import prepare
from tests import postgres
from tests.index.postgres.test_growth import one_of_everything
from tests.served import ECHO, until


@pytest.fixture
def started():
    """Takes a server, and closes it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(server))


def configure(database, file, text):
    with (database.folder / "data" / file).open("a") as stream:
        stream.write(f"{text}\n")


def primary_and_standby(started):
    primary, standby = started(postgres.new()), started(postgres.new())
    configure(primary, "pg_hba.conf", "host replication all all password")
    shutil.rmtree(standby.folder / "data")
    subprocess.run(["cp", "-a", primary.folder / "data", standby.folder], check=True)
    configure(standby, "standby.signal", "")
    configure(standby, "postgresql.conf", f"primary_conninfo = '{primary.url}'")
    return primary.start(), standby.start()


def use_fully(rig, url):
    rig.restart(index=url)
    rig.index.updates_descriptor()
    one_of_everything(rig, "key")
    id = rig.submit(b"a")
    rig.drain()
    rig.time += 60
    rig.index.tidy(), rig.index.check_storage()
    assert rig.outcomes(id) == [b"a01"]
    until(lambda: id in rig.index.updated_jobs(), "the notification")


@pytest.mark.slow
def test_tls_with_a_verified_certificate(rig, started, tmp_path):
    database = started(postgres.new())
    data = database.folder / "data"
    for folder in (data, tmp_path):
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
        files = "-keyout server.key -out server.crt"
        subprocess.run(["openssl", *request.split(), *files.split()], cwd=folder, check=True, capture_output=True)
    shutil.chown(data / "server.key", data.stat().st_uid)
    configure(database, "postgresql.conf", "ssl = on")
    (data / "pg_hba.conf").write_text("hostssl all all all scram-sha-256\n")
    by_address = f"{database.start().url}?sslmode=verify-full&sslrootcert={data}/server.crt"
    url = by_address.replace("127.0.0.1", "localhost") + "&hostaddr=127.0.0.1"

    use_fully(rig, url)
    rig.submit(large := bytes(range(256)) * 30_000)
    assert rig.run(0, b"") == [large]
    for wrong, cause in (
        (by_address, "does not match host name"),
        (url.replace(str(data), str(tmp_path)), "certificate verify failed"),
    ):
        with pytest.raises(SetupError, match=cause):
            prepare(replace(rig.config, index=wrong))


@pytest.mark.parametrize(("role", "query"), [("narrow", "?options=-csearch_path%3Dmodels"), ("models", "")])
def test_a_role_that_owns_only_its_schema(rig, sql, role, query):
    sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    sql(f"CREATE DATABASE of_{role}")
    url = postgres.shared().url.removesuffix("postgres") + f"of_{role}"
    postgres.query(url, f"REVOKE ALL ON SCHEMA public FROM public; REVOKE TEMP ON DATABASE of_{role} FROM public")
    postgres.query(url, f"CREATE SCHEMA models AUTHORIZATION {role}")
    use_fully(rig, url.replace("//pipeline:", f"//{role}:") + query)


def test_a_database_that_publishes_all_its_tables(rig, sql):
    sql("CREATE DATABASE published")
    url = postgres.shared().url.removesuffix("postgres") + "published"
    postgres.query(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    use_fully(rig, url)
    without_identity = """
    SELECT relname FROM pg_class c WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND relreplident <> 'f'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
    """
    assert postgres.query(url, without_identity) == []


@pytest.mark.slow
def test_a_database_that_becomes_read_only_is_noticed_before_any_write(rig, started):
    url = started(postgres.new()).start().url
    rig.restart(index=url)

    def trouble():
        try:
            return rig.index.check_storage()
        except Unavailable as error:
            return str(error)

    for value in ("on", "off"):
        postgres.query(url, f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        postgres.query(url, "SELECT pg_reload_conf()")
        until(lambda: ("read-only" in (trouble() or "")) == (value == "on"), "the change")  # noqa: B023
    assert rig.job(rig.submit(b"a")).status == "queued"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["direct", "pooled"])
def test_a_url_with_the_standby_first_finds_the_primary_and_follows_a_promotion(serve, started, way):
    primary, standby = primary_and_standby(started)
    hosts = [standby, primary]
    if way == "pooled":
        hosts = [started(postgres.PgBouncer(host, pool_mode="transaction")) for host in hosts]
    url = f"postgresql://pipeline:{PASSWORD}@{','.join(f'127.0.0.1:{host.port}' for host in hosts)}/postgres"
    held = "import probe\ndef predictor(inputs):\n    if 'hold' in inputs: probe.hold('hold')\n    return inputs"
    server = serve(held, ECHO, env={"PIPELINE_INDEX": url})
    ids = [server.result(server.submit(["done"]))["id"], server.submit(["hold"])]
    server.wait_until_held("hold")
    ids.append(server.submit(["queued"]))

    primary.stop()  # It first sends the standby all that it has.
    until(lambda: server.http.get("/health/ready").status_code == 503, "not ready")
    server.wait_for_log("cannot reach")
    assert server.http.get("/health/ready").status_code == 503
    server.release("hold")
    assert postgres.query(standby.url, "SELECT pg_promote()") == [(True,)]

    until(lambda: server.http.get("/health/ready").status_code == 200, "ready")
    assert [server.result(id)["outputs"] for id in ids] == [["done"], ["hold"], ["queued"]]
    assert until(lambda: server.predict(["new"]).get("outputs")) == ["new"]
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_restart_behind_a_pooler_loses_nothing(serve, started):
    database = started(postgres.new()).start()
    pooler = started(postgres.PgBouncer(database, pool_mode="transaction", server_login_retry=1))
    server = serve(ECHO, env={"PIPELINE_INDEX": pooler.before(database.url)})
    ids = [server.submit([number]) for number in range(20)]
    database.stop("immediate")
    assert server.http.get("/health/ready").status_code == 503
    database.start()
    until(lambda: server.http.get("/health/ready").status_code == 200, "ready")
    assert [server.result(id)["outputs"] for id in ids] == [[number] for number in range(20)]
    assert until(lambda: server.predict(["new"]).get("outputs")) == ["new"]
