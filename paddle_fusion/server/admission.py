"""Admission control: limits the number of pending requests and the total size of their bodies."""

from __future__ import annotations

import asyncio
from contextlib import ExitStack

from fastapi import Request

from paddle_fusion.server.errors import ApiError

MAX_REQUESTS = 512
MAX_BODY_BYTES, MAX_HELD_BYTES = 32 * 2**20, 2**30
BODY_SECONDS = 120


class Admission:
    """Only the event loop calls it."""

    def __init__(self) -> None:
        self.requests = self._bytes = 0

    async def body_of(self, request: Request, held: ExitStack) -> bytearray:
        """The request keeps its place until `held` closes."""
        _check_size(int(request.headers.get("content-length", 0)))
        self._hold(1, 0)
        held.callback(self._release, 1, 0)
        try:
            return await asyncio.wait_for(self._read(request, held), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None

    async def _read(self, request: Request, held: ExitStack) -> bytearray:
        body = bytearray()
        try:
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                self._hold(0, len(chunk))
                body += chunk
        finally:
            held.callback(self._release, 0, len(body))
        return body

    def _hold(self, requests: int, size: int) -> None:
        if self.requests + requests > MAX_REQUESTS or self._bytes + size > MAX_HELD_BYTES:
            limits = f"{MAX_REQUESTS} requests, or {MAX_HELD_BYTES >> 20} MiB of them"
            raise ApiError(503, f"the queue is full, with {limits}; try again later", code="queue_full")
        self.requests, self._bytes = self.requests + requests, self._bytes + size

    def _release(self, requests: int, size: int) -> None:
        self.requests, self._bytes = self.requests - requests, self._bytes - size


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is too large; expected at most {MAX_BODY_BYTES >> 20} MiB")
