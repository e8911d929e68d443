"""A TCP relay on loopback, in front of the tests' PostgreSQL, that can cut a connection at a chosen COMMIT."""

import select
import socket
import socketserver
import threading
import time
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = port, self.server_address[1]
        self.marker, self.fate, self.has_cut = None, None, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def cut(self, marker, fate):
        """Once, in the next transaction that sends this text. Its COMMIT `arrives`, arrives `late` or is `lost`."""
        self.has_cut.clear()
        self.marker, self.fate = marker.encode(), fate

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client, is_marked = self.server, self.request, False
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.upstream)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(1 << 16)):
                    return None
                if sender is client and relay.marker and relay.marker in data:
                    is_marked, relay.marker = True, None
                if sender is client and is_marked and b"COMMIT\0" in data:
                    return self._cut(server, data)
                (server if sender is client else client).sendall(data)

    def _cut(self, server, commit):
        if self.server.fate == "late":
            self.request.shutdown(socket.SHUT_RDWR)
            time.sleep(0.3)
        if self.server.fate != "lost":
            server.sendall(commit)
            assert b"COMMIT" in server.recv(1 << 16)
        self.server.has_cut.set()
