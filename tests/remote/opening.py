"""An index whose queue operations go the whole way round: through a relay, a WebSocket and a gateway."""

import contextlib
import threading
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.child_protocol.specs import GatewaySpec, ServedPipeline
from pipeline.core.records import Worker
from pipeline.index.sqlite.index import SqliteIndex
from pipeline.remote.connector import Connector
from pipeline.remote.gateway.gateway import Gateway, welcome_to
from pipeline.remote.protocol.messages import REVISION, Hello
from pipeline.remote.queue import RemoteQueue
from pipeline.remote.relay import Relay
from pipeline.supervisor.listeners import listen_locally
from tests.index.sqlite.opening import connect as connect_directly
from tests.served import PATIENCE

KEY = "worker-key"


class Borrowed:
    """The test's own chooser, in the place of the one that the gateway would make."""

    offer = None
    stage, concurrency, delay, slack, has_siblings = 0, 1, 0.0, 1e6, False

    def __init__(self, ahead):
        self.ahead, self.chooser = ahead, None

    window = property(lambda self: self.chooser.window)

    def predict(self, batch):
        return 0.0

    def lead(self, seconds):
        return 0.0

    def choose(self, backlog, now, free_calls):
        return self.chooser.choose(backlog, now)

    def profile(self):
        return ""

    def back_off(self, *, is_partial):
        return False

    def learn(self, batch, report, away):
        pass


class Remote:
    def __init__(self, config, clock, ahead=0):
        self.direct = connect_directly(config, clock)
        self.relays, self.queues = {}, {}
        self._config, self._ahead, self._chooser = config, ahead, Borrowed(ahead)
        self._clock = clock
        self._stack = contextlib.ExitStack()
        self._gateway, self._retired, self._is_asked = None, [], False

    def __getattr__(self, name):
        return getattr(self.direct, name)

    def register(self, worker, schemas=None):
        self._queue(worker).register(worker, schemas)

    def heartbeat(self, worker):
        with self._asking(worker) as queue:
            return queue.heartbeat(worker)

    def claim(self, worker, chooser):
        return self._queue(worker).claim(worker, self._lend(chooser))

    def finish(self, worker, batch, report, then=None):
        with self._asking(worker) as queue:
            return queue.finish(worker, batch, self._sent(worker, report), then and self._lend(then))

    def emit(self, worker, batch, chunks, report):
        with self._asking(worker) as queue:
            return queue.emit(worker, batch, chunks, self._sent(worker, report))

    def reserve_call(self, worker, inputs, longest_wait=None):
        return self._queue(worker).reserve_call(worker, inputs, longest_wait)

    def wait(self, worker, seconds):
        if not seconds:
            return self.direct.wait(worker, 0)
        if worker.name not in self.queues:
            self.register(worker)
        return self._queue(worker).wait(worker, seconds)

    def retire(self, name, stage, loss, *, replaced):
        self.direct.retire(name, stage, loss, replaced=replaced)
        if queue := self.queues.get(name):
            self._retired.append(queue)
            for old in self._retired[:-3]:  # A test may still try the last few.
                old.close()

    def example(self, stage):
        with self._visitor() as queue:
            return queue.example(stage)

    def leave_example(self, stage, example, files=()):
        with self._visitor() as queue:
            queue.leave_example(stage, example, self._moved(queue, files))

    def close(self):
        self._stack.close()
        self.direct.close()

    def _open_index(self):
        """The gateway's own writes would come at random moments of the test's clock, and after the server's death."""
        index = SqliteIndex(self._config, clock=self._clock)
        if not self._ahead:
            beat = index.heartbeat
            index.heartbeat = lambda worker: self._is_asked and beat(worker)
            index.retire = lambda *_, **__: None
        return index

    @contextlib.contextmanager
    def _asking(self, worker):
        self._is_asked = True
        try:
            yield self._queue(worker)
        finally:
            self._is_asked = False

    def _lend(self, chooser):
        self._chooser.chooser = chooser
        return self._chooser

    def _sent(self, worker, report):
        self._moved(self._queue(worker), [file for files in report.files.values() for file in files])
        return report

    def _moved(self, queue, files):
        """The tests make their drafts at the index, and a remote worker makes its own."""
        for file in files:
            queue.files.create(file.key)[1].write_bytes(self.direct.files.path(file.key).read_bytes())
            self.direct.files.discard([file.key])
        return files

    @contextlib.contextmanager
    def _visitor(self):
        worker = Worker("visitor", len(self._config.stages) - 1, 1, "host", "cpu", "ready")
        self.register(worker)
        yield self.queues[worker.name]

    def _queue(self, worker):
        if worker.name not in self.queues:
            stage = list(self._config.stages)[worker.stage]
            hello = Hello(worker.name, stage, {"file": "digest"}, "cpu", self._ahead, REVISION)
            folder = Path(self._config.state, "remote", worker.name)
            self.queues[worker.name] = queue = RemoteQueue(
                self._relay(stage), hello, folder, lambda _: None, lambda: False
            )
            self._stack.callback(queue.close)
        return self.queues[worker.name]

    def _relay(self, stage):
        config, path = self._config, Path(self._config.state, f"{stage}-{id(self)}.sock")
        if stage not in self.relays:
            connector = Connector(f"unix:{self._open_gateway()}", KEY, print)
            welcome = welcome_to(stage, config)
            self.relays[stage] = Relay(
                connector, welcome, self._stack.enter_context(listen_locally(path)), lambda _: []
            )
            self._stack.callback(self.relays[stage].leave)
        return str(path)

    def _open_gateway(self):
        path = Path(self._config.state, f"gateway-{id(self)}.sock")
        if self._gateway is None:
            listener, is_over = self._stack.enter_context(listen_locally(path)), threading.Event()
            served = ServedPipeline(self._config, self._config.state, "serving", "run")
            spec = GatewaySpec(replace(self._config, worker_keys=(KEY,)), {"": served}, "", 0)
            self._gateway = gateway = Gateway(spec, lambda _: self._open_index(), print, lambda *_: self._chooser)

            def accept():
                while not is_over.is_set():
                    gateway.accept(listener, 0.01)
                assert gateway.stop(PATIENCE)

            (thread := threading.Thread(target=accept)).start()
            self._stack.callback(thread.join)
            self._stack.callback(is_over.set)
        return path
