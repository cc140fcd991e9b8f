"""Writes output to stdout and progress and warnings to stderr, without interleaving their lines."""

from __future__ import annotations

import os
import stat
import sys
import time

from tqdm import tqdm

_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} pages{postfix} [{elapsed}<{remaining}]"
_LOG_INTERVAL = 10  # seconds between the lines of progress where stderr is no terminal


class Console:
    def __init__(self, pages: int) -> None:
        self.pages, self.pages_done, self.tiles, self.tiles_done = pages, 0, 0, 0
        self.failed = False
        self._is_terminal = sys.stderr.isatty()
        # Whatever else stdout is, it may end up where stderr does.
        self._is_apart = self._is_terminal and stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        self._is_mid_line = False
        self._notes: list[str] = []
        self._bar: tqdm | None = None
        self._logged = (-float("inf"), (0, 0))  # when, and at what counts

    def start(self) -> None:
        """Shows progress from now on."""
        self._bar = tqdm(
            total=self.pages,
            bar_format=_FORMAT,
            leave=False,
            dynamic_ncols=self._is_terminal,
            delay=0 if self._is_terminal else float("inf"),
        )

    def write(self, text: str) -> None:
        if not text:
            return
        if self._bar is not None and self._is_terminal and not (self._is_mid_line or self._is_apart):
            self._bar.clear()
        sys.stdout.write(text)
        sys.stdout.flush()
        self._is_mid_line = not (self._is_apart or text.endswith("\n"))
        if text.endswith("\n"):
            self.refresh()

    def note(self, text: str) -> None:
        self._notes.append(" ".join(text.splitlines()))
        self.refresh()

    def error(self, text: str) -> None:
        self.failed = True
        self.note(f"error: {text}")

    def on_tile(self, done: int, total: int) -> None:
        if done:
            self.tiles_done += 1
        else:
            self.tiles += total
        self.refresh()

    def refresh(self, *, last: bool = False) -> None:
        """Brings stderr up to date, unless a line of an answer is under way."""
        if self._is_mid_line:
            return
        bar = self._bar
        if bar is not None and self._is_terminal:
            bar.clear()
        while self._notes:
            print(self._notes.pop(0), file=sys.stderr, flush=True)
        if bar is None:
            return
        bar.total, bar.n = self.pages, self.pages_done
        bar.set_postfix_str(f"{self.tiles_done}/{self.tiles} tiles" * bool(self.tiles), refresh=False)
        now, counts = time.monotonic(), (self.pages_done, self.tiles)
        if self._is_terminal:
            bar.refresh()
        elif counts != self._logged[1] if last else any(counts) and now >= self._logged[0] + _LOG_INTERVAL:
            print(bar, file=sys.stderr, flush=True)
            self._logged = now, counts

    def close(self) -> None:
        if self._is_mid_line:  # the run was cut short
            print(file=sys.stderr)
            self._is_mid_line = False
        self.refresh(last=True)
        if self._bar is not None:
            self._bar.close()
