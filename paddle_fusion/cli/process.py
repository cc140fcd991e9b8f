"""Process setup for the commands that run a model, and the exit statuses for their errors."""

from __future__ import annotations

import gc
import io
import logging
import os
import sys
from collections.abc import Callable

from paddle_fusion.core.threads import get_num_threads, set_num_threads

_EXTRAS = {"docling_core": "documents", "ray": "ray", "fastapi": "serve", "uvicorn": "serve"}


def run(command: Callable[[], int]) -> int:
    """The exit status of `command`, with no traceback."""
    set_num_threads(get_num_threads())  # for Paddle's own matmul too
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or a pipe gets UTF-8. A terminal keeps its own encoding, which may lack a character.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    gc.freeze()  # or every full collection walks Paddle's modules, which takes 0.3 s at exit alone
    logging.disable(logging.INFO)  # Paddle turns on every library's log
    try:
        return command()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again on exit
        return 141
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        needed = f'"paddle_fusion[{_EXTRAS[package]}]"' if package in _EXTRAS else package
        message = f"{error}; run: pip install {needed}"
    except (OSError, TypeError, ValueError) as error:
        message = " ".join(str(error).split())
    finally:
        logging.disable(logging.NOTSET)
    print(f"error: {message}", file=sys.stderr)
    return 1
