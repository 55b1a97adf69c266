"""The gateway, as the supervisor starts it."""

import os
import socket
import sys

from pipeline.core.child_protocol.events import Drained, Notice, Ready
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.child_protocol.specs import GatewaySpec
from pipeline.processes.open_index import open_index
from pipeline.remote.gateway.gateway import Gateway

_TICK = 0.1


def main() -> None:
    link = Link()
    spec = link.spec(GatewaySpec)
    # A thread that writes to the index waits this long after each statement, with the index locked.
    sys.setswitchinterval(0.0003)
    gateway = Gateway(spec, open_index, lambda pipeline, stage, text: link.send(Notice(text, stage, pipeline)))
    drained = set[str]()
    with socket.socket(fileno=spec.listener) as listener:
        link.shared_status.beat()
        link.send(Ready())
        while link.shared_status.order != Order.STOP:
            link.shared_status.beat()
            if newer := link.newer_spec(GatewaySpec):
                gateway.update(spec := newer)
            link.shared_status.applied_version = link.spec_version
            for name, served in spec.pipelines.items():
                if served.state == "stopping" and served.run not in drained and not gateway.has_workers(served):
                    drained.add(served.run)
                    link.send(Drained(name))
            gateway.accept(listener, _TICK)
    while not gateway.stop(_TICK):
        link.shared_status.beat()
    os._exit(0)
