"""The single thread that runs the model: the vision encoder for new requests, and the engine's steps."""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import paddle

from paddle_fusion.core.dispatch import Scope, current_scope, in_scope
from paddle_fusion.engine import Engine, Generation
from paddle_fusion.models.vlm import VLM, ImageOptions
from paddle_fusion.server.answer import Answer, Piece
from paddle_fusion.server.conversation import Conversation
from paddle_fusion.server.errors import ApiError
from paddle_fusion.server.protocol import ChatRequest

# Of a vision pass, between two steps. A step costs about the same for one answer as for many, so more of
# them would slow a burst of requests. Only the reader of a stream sees a pause.
_SECONDS_TO_A_STEP, _SECONDS_WITH_NO_STREAM = 0.25, 2.0
_STOPPING = "the server is shutting down"


@dataclass(eq=False)
class Job:
    """`send` gets pieces, of which the last has a `finish`, or else an error. It runs in the worker."""

    request: ChatRequest
    conversation: Conversation
    send: Callable[[Piece | ApiError], object]
    is_abandoned: bool = False

    def abandon(self) -> None:
        """Its client is gone. It may wait a while yet, so it lets its images go now."""
        self.is_abandoned, self.conversation = True, Conversation([])


class Worker:
    def __init__(self, model: VLM, batch_size: int) -> None:
        self._model, self._batch_size = model, batch_size
        self._engine = Engine(model.spec, model.weights, batch_size=batch_size)
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None ends the thread
        self._running: dict[Job, tuple[Generation, Answer]] = {}
        self._deadline, self._stepped_at = math.inf, 0.0
        self._thread = threading.Thread(target=self._run, args=(paddle.get_device(), current_scope()))
        self._thread.start()

    @property
    def is_stopping(self) -> bool:
        return self._deadline < math.inf

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def stop(self, seconds: float) -> None:
        """Waiting requests fail, and running ones that have not finished within that time."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def close(self) -> None:
        self.stop(0)
        self._waiting.put(None)
        self._thread.join()

    def _run(self, device: str, scope: Scope) -> None:
        paddle.set_device(device)  # which each thread has for itself
        with paddle.no_grad(), in_scope(scope):
            while True:
                has_room = len(self._running) < self._batch_size or self.is_stopping
                if self._running and (self._waiting.empty() or not has_room):
                    self._step()
                elif job := self._waiting.get():
                    self._start(job)
                else:
                    return

    def _start(self, job: Job) -> None:
        model, given = self._model, job.request.mm_processor_kwargs
        try:
            if self.is_stopping:
                raise ApiError(503, _STOPPING)
            self._pause(job)
            images = ImageOptions(given.do_image_splitting, given.min_pixels, given.max_pixels)
            request, tiles = model.prepare(job.conversation.decoded(), images, **job.request.decoding())
            if (length := len(request.ids)) >= (most := self._engine.max_length):
                raise ValueError(f"the prompt has {length} tokens; expected fewer than {most}")
            request = model.with_embeddings(request, tiles, pause=partial(self._pause, job))
            self._running[job] = self._engine.submit(request), Answer(model, job.request, length)
        except ValueError as error:
            job.send(ApiError(400, str(error)))
        except Exception as error:
            job.send(_as_api_error(error))

    def _pause(self, job: Job) -> None:
        """In the vision pass of `job`."""
        streams = any(other.request.stream for other in self._running)
        if time.monotonic() >= self._stepped_at + (
            _SECONDS_TO_A_STEP if streams else _SECONDS_WITH_NO_STREAM
        ):
            self._step()
        if job.is_abandoned or time.monotonic() >= self._deadline:
            raise ApiError(503, _STOPPING)

    def _step(self) -> None:
        failure = ApiError(503, _STOPPING) if time.monotonic() >= self._deadline else None
        try:
            self._engine.step()
        except Exception as error:  # out of memory, for one
            failure = _as_api_error(error)
        for job, (generation, answer) in list(self._running.items()):
            answer.read(generation)
            own = ApiError(500, generation.error) if generation.error else None if answer.finish else failure
            if own:
                job.send(own)
            elif answer.finish or job.request.stream:
                job.send(answer.take())
            if own or answer.finish or job.is_abandoned:
                self._engine.cancel(generation)
                del self._running[job]
        self._stepped_at = time.monotonic()


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ApiError(500, f"the model failed with {type(error).__name__}; the server's log has the cause")
