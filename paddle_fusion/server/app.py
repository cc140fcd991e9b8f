"""The HTTP routes. They only pass requests to the worker thread, and relay its output to the client."""

from __future__ import annotations

import asyncio
import hmac
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from paddle_fusion.server import protocol, replies
from paddle_fusion.server.admission import Admission
from paddle_fusion.server.answer import Piece
from paddle_fusion.server.conversation import Conversation
from paddle_fusion.server.errors import ApiError
from paddle_fusion.server.worker import Job, Worker

Pieces = asyncio.Queue[Piece | ApiError]

_HUNG_UP = "the client has hung up"


def create_app(worker: Worker, name: str, nickname: str, api_key: str | None) -> FastAPI:
    """A request may leave the model unnamed, or call it `name` or anything that holds `nickname`."""
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(_ERRORS, _error_response))
    admission = Admission()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "paddle_fusion"}

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key is not None and not hmac.compare_digest(given, api_key.encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok", "requests": admission.requests})

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.post("/chat/completions")
    async def complete(http: Request) -> Response:
        with ExitStack() as held:
            request = protocol.parse(await admission.body_of(http, held))
            if request.model not in ("", name) and _letters(nickname) not in _letters(request.model):
                message = f"model is {request.model!r:.200}; this server has {name!r}"
                raise ApiError(404, message, "model", "model_not_found")
            conversation = await asyncio.to_thread(Conversation, request.messages)
            request.messages.clear()  # with their base64
            pieces, loop = Pieces(), asyncio.get_running_loop()
            job = Job(request, conversation, lambda x: loop.call_soon_threadsafe(pieces.put_nowait, x))
            worker.submit(job)
            # The request keeps its place until its connection ends, or its reply is whole.
            _watchers.add(watcher := asyncio.create_task(_watch(http, job, pieces, held.pop_all())))
            watcher.add_done_callback(_watchers.discard)
        if isinstance(first := await pieces.get(), ApiError):
            raise first
        if not request.stream:
            return _json(replies.Reply(name).whole(first))
        events = _events(replies.Reply(name), first, pieces, request.stream_options.include_usage)
        return StreamingResponse(events, media_type="text/event-stream")

    app.include_router(v1)
    return app


_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
_ERRORS = (ApiError, HTTPException, ClientDisconnect)


async def _watch(http: Request, job: Job, pieces: Pieces, held: ExitStack) -> None:
    with held:
        while (await http.receive())["type"] != "http.disconnect":
            pass
    job.abandon()
    pieces.put_nowait(ApiError(400, _HUNG_UP))


async def _events(
    reply: replies.Reply, piece: Piece | ApiError, pieces: Pieces, include_usage: bool
) -> AsyncIterator[str]:
    yield reply.opening()
    while isinstance(piece, Piece):
        if events := reply.events(piece, include_usage):
            yield events
        if piece.finish:
            return
        piece = await pieces.get()
    yield replies.event(piece.body)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    error = error if isinstance(error, ApiError) else ApiError(400, _HUNG_UP)
    return _json(error.body, error.status, {"Retry-After": "5"} if error.status == 503 else None)


def _json(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
