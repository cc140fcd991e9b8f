"""Formats a completion as an OpenAI response: one JSON object, or a stream of server-sent events."""

from __future__ import annotations

import json
import time
import uuid

from paddle_fusion.server.answer import Piece

DONE = "data: [DONE]\n\n"


def event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"  # in ASCII, since some clients split lines at U+2028


class Reply:
    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, piece: Piece) -> dict[str, object]:
        choice = _choice(piece.finish, message={"role": "assistant", "content": piece.text})
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(piece)}

    def opening(self) -> str:
        return self._chunk(choices=[_choice(None, delta={"role": "assistant", "content": ""})])

    def events(self, piece: Piece, include_usage: bool) -> str:
        events = self._chunk(choices=[_choice(None, delta={"content": piece.text})]) if piece.text else ""
        if piece.finish:
            events += self._chunk(choices=[_choice(piece.finish, delta={})])
            events += self._chunk(choices=[], usage=_usage(piece)) * include_usage + DONE
        return events

    def _chunk(self, **fields: object) -> str:
        return event(self._head | {"object": "chat.completion.chunk"} | fields)


def _choice(finish: str | None, **content: object) -> dict[str, object]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


def _usage(piece: Piece) -> dict[str, int]:
    prompt, completion = piece.prompt_tokens, piece.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
