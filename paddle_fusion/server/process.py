"""Runs the server until a signal ends it."""

from __future__ import annotations

import socket
from contextlib import closing
from types import FrameType

import uvicorn

from paddle_fusion.models import VLM
from paddle_fusion.server.app import create_app
from paddle_fusion.server.worker import Worker

GRACE_SECONDS = 8  # within the ten that Docker gives


def listen(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # so that a streamed token leaves at once
    return listener


def serve(model: VLM, name: str, listener: socket.socket, api_key: str | None, batch_size: int) -> None:
    with closing(Worker(model, batch_size)) as worker:

        class Server(uvicorn.Server):
            def handle_exit(self, sig: int, frame: FrameType | None) -> None:
                worker.stop(0 if self.should_exit else GRACE_SECONDS)  # a second signal does not wait
                self.should_exit = True

        app = create_app(worker, name, model.nickname, api_key)
        options = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=600,  # above the clients' own, or they may reuse a connection as it closes
            timeout_graceful_shutdown=GRACE_SECONDS + 10,
        )
        Server(options).run([listener])
