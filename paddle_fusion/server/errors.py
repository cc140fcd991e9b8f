"""OpenAI-style error responses."""

from __future__ import annotations

_TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """`param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
