"""A real `pipeline serve` on a free loopback port, for tests to talk to and to break."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import httpx
import psutil
import psycopg
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests import postgres

PATIENCE = 60
COMMAND = (sys.executable, "-m", "pipeline")
ECHO = "def predictor(inputs):\n    return inputs\n"

# Predictors import this to leave traces, and to be held until the test lets them go.
PROBE = """
import json, os, time
from pathlib import Path

HERE = Path(__file__).parent

def note(name, value):
    with open(HERE / f"{name}.notes", "a") as file:
        file.write(json.dumps(value) + "\\n")

def hold(name):
    note(f"{name}-held", os.getpid())
    while not (HERE / f"{name}.open").exists():
        time.sleep(0.01)
"""


def until(condition, what="the condition", seconds=PATIENCE):
    """Returns the first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def remove(path):
    """As `rm -rf` does, but again if the server has made something in it meanwhile."""
    until(lambda: not subprocess.run(["rm", "-rf", path], capture_output=True).returncode)


def write_folder(folder, *predictors, example=None, config=None):
    """`predictors` are the sources of predictor_1.py, predictor_2.py, ..."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "probe.py").write_text(PROBE)
    for number, source in enumerate(predictors, 1):
        (folder / f"predictor_{number}.py").write_text(textwrap.dedent(source))
    if example is not None:
        (folder / "example.py").write_text(f"example = {example!r}\n")
    if config is not None:
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def environment(**changes):
    return {name: value for name, value in os.environ.items() if not name.startswith("PIPELINE_")} | changes


def index_for(folder):
    """The variable that gives the folder an index of its own in PostgreSQL, in a run with TEST_INDEX=postgres."""
    return {"PIPELINE_INDEX": postgres.shared().url_for(folder)} if postgres.IS_SERVED else {}


def run_command(*words, **options):
    command = [*COMMAND, *map(str, words)]
    env = environment(**index_for(next((word for word in words if isinstance(word, Path)), options.get("cwd"))))
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **{"env": env} | options)


@contextlib.contextmanager
def control_socket(state):
    """A name for the owner's socket in a state folder. Its own path may be longer than the kernel takes."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.symlink(state, f"{folder}/state")
        yield f"{folder}/state/control.sock"


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _events_in(lines):
    fields = {}
    for line in lines:
        if line:
            fields.update([line.split(": ", 1)] if line != ":" else [])
        elif fields:
            yield fields["event"], json.loads(fields["data"]), fields["id"]
            fields = {}


class Running:
    """A command that goes on until it is stopped."""

    def __init__(self, folder, log_path, words, env=None):
        self.folder = Path(folder)
        self._log_path = log_path
        env = index_for(folder) | (env or {})
        self.index = env.get("PIPELINE_INDEX")
        """The URL of its database, if it has one."""
        with open(log_path, "wb") as log:
            self.process = subprocess.Popen(
                list(map(str, words)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**env),
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern, seconds=PATIENCE):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"the server exited without logging {pattern!r}:\n{self.log}"
            return match

        return until(found, f"{pattern!r} in the log", seconds)

    def notes(self, name):
        """What predictors have passed to `probe.note`."""
        path = self.folder / f"{name}.notes"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait_until_held(self, name):
        return until(lambda: self.notes(f"{name}-held"), f"a predictor to reach {name}")

    def release(self, name):
        (self.folder / f"{name}.open").touch()

    def spool(self):
        """The sizes of its large values and files, drafts too, by name."""
        sizes = {}
        for path in (self.folder / ".pipeline" / "spool").iterdir():
            with contextlib.suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size
        return sizes | (postgres.stored(self.index) if self.index else {})

    @contextlib.contextmanager
    def write_lock(self):
        if self.index:
            with psycopg.connect(self.index) as connection:
                connection.execute("LOCK TABLE shares IN EXCLUSIVE MODE")
                yield
        else:
            with open(self.folder / ".pipeline" / "write.lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield

    def tree(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def kill(self):
        """SIGKILL to everything, the supervisor first so that it sees none of it."""
        tree = self.tree() if self.process.poll() is None else []
        for process in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        until(lambda: all(map(is_gone, tree)), "the processes to end")


class Served(Running):
    def __init__(self, folder, log_path, *flags, env=None, command=COMMAND):
        super().__init__(folder, log_path, [*command, "serve", folder, "--port", "0", *flags], env)
        self.http = httpx.Client(timeout=PATIENCE, trust_env=False, verify=False)

    def wait_until_listening(self):
        self.url = self.wait_for_log(r'starting .* at ([^\s"]+)["\n]')[1]
        self.http.base_url = self.url
        return self

    def wait_until_ready(self, seconds=PATIENCE):
        self.wait_for_log("ready at", seconds)
        until(lambda: self.http.get("/health/ready").status_code == 200, "ready")
        return self

    def submit(self, inputs, **fields):
        reply = self.http.post("/jobs", json={"inputs": inputs, **fields})
        assert reply.status_code == 202, reply.text
        return reply.json()["id"]

    def job(self, id, wait=0):
        reply = self.http.get(f"/jobs/{id}", params={"wait": wait})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def result(self, id):
        job = self.job(id, PATIENCE - 5)
        assert job["finished_at"], f"the job has not ended: {job}\n{self.log}"
        return job

    def predict(self, inputs, **fields):
        return self.http.post("/predict", json={"inputs": inputs, **fields}).json()

    @contextlib.contextmanager
    def events(self, id, after=None):
        """An iterator of (kind, data, id)."""
        headers = {} if after is None else {"Last-Event-ID": after}
        with self.http.stream("GET", f"/jobs/{id}/events", headers=headers) as reply:
            assert reply.status_code == 200, reply.read()
            yield _events_in(reply.iter_lines())

    def stages(self):
        return self.http.get("/stages").json()["stages"]

    def worker(self, stage):
        """The first worker of the stage with that sequence number, from 0."""
        return psutil.Process(until(lambda: self.stages()[stage]["workers"], "a worker")[0]["pid"])

    def metric(self, name, **labels):
        """The sum of the samples with those labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        assert values, f"there is no sample {name} {labels}"
        return sum(values)

    def close(self):
        self.http.close()
        self.kill()
