"""Runs a function in a fresh process, which has its own memory and imports only what the function needs."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def _prepare(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    os.dup2(2, 1)  # stdout is for the tables


def new_process(**variables: str) -> ProcessPoolExecutor:
    """One process, with these environment variables, that keeps its globals from one call to the next."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (variables,))


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    with new_process() as process:
        return process.submit(function, *arguments).result()
