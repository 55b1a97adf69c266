"""A TCP relay to the tests' database, which can fail as a network does."""

import contextlib
import select
import socket
import threading

from tests import postgres


class Relay:
    def __init__(self, url):
        self.loses_a_commit = False
        """Once: the database commits, and the connection breaks before it can say so."""
        self.is_silent = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._peers = {}
        self._is_closed = False
        self.url = url.replace(f":{postgres.shared().port}/", f":{self._listener.getsockname()[1]}/")
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self._is_closed = True
        self._thread.join()
        for end in [self._listener, *self._peers]:
            end.close()

    def _run(self):
        while not self._is_closed:
            for end in select.select([] if self.is_silent else [self._listener, *self._peers], [], [], 0.02)[0]:
                if self.is_silent:
                    break
                if end is self._listener:
                    client, database = end.accept()[0], socket.create_connection(("127.0.0.1", postgres.shared().port))
                    self._peers |= {client: database, database: client}
                elif end in self._peers and not self._pass_on(end):
                    self._peers.pop(self._peers[end]).close()
                    self._peers.pop(end).close()

    def _pass_on(self, end):
        with contextlib.suppress(OSError):
            data = end.recv(1 << 20)
            if self.loses_a_commit and b"C\0\0\0\x0bCOMMIT\0" in data:
                self.loses_a_commit = False
                return False
            self._peers[end].sendall(data)
            return bool(data)
        return False
