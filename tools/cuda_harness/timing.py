"""Times the kernels with CUDA events, against a device copy, PyTorch's eager mode and `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import torch._functorch.config

from . import reference
from .interface import ITEM_SIZES, Library
from .operators import Operators, Shape, Tensor
from .workloads import DECODINGS, Decoding, Workload, decode_attention, repetition_penalty_, workloads

COPY_SHARE = 0.9  # of the copy's bandwidth: the target, with being no slower than torch.compile
_ROUNDS, _CALLS, _HEAD_START_COPIES = 7, 10, 40


class Timing(NamedTuple):
    name: str
    seconds: dict[str, float]  # of "ours", "eager", "compiled" and "copy"
    copy_share: float | None  # None for a kernel that does not stream
    agrees: bool  # with PyTorch's results

    @property
    def meets_targets(self) -> bool:
        return (self.copy_share or 0) >= COPY_SHARE and self.seconds["ours"] <= self.seconds["compiled"]


def _wrapped(x: torch.Tensor) -> Tensor:
    return Tensor(x.data_ptr(), tuple(x.shape), str(x.dtype).removeprefix("torch."), x)


def _agree(ours: Sequence[Any], theirs: Sequence[torch.Tensor]) -> bool:
    """A coarse check at full size, within a few roundings. The float64 reference judges the small cases."""
    return all(
        float((x.owner.float() - y.detach().float()).abs().max())
        <= max(2 * reference.EPSILON[x.dtype], 1e-4) * float(y.detach().abs().max())
        for x, y in zip(ours, theirs, strict=True)
    )


class Stopwatch:
    def __init__(self, library: Library, device: str, stream: int | None, size: int) -> None:
        """`size` is the least number of bytes in each job's first tensor."""
        self._device, self._size = device, size
        self._operators = Operators(library, self._empty, stream)
        source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
        self._copy = partial(torch.empty_like(source).copy_, source)
        torch._functorch.config.donated_buffer = False  # so that a compiled backward can run again

    def _empty(self, shape: Shape, dtype: str) -> Tensor:
        return _wrapped(torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))

    def _seconds_per_call(self, function: Callable[[], object]) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(_HEAD_START_COPIES):  # Python queues the calls meanwhile, so only the device is timed
            self._copy()
        start.record()
        for _ in range(_CALLS):
            function()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1000 / _CALLS

    def _time(self, name: str, moved: int | None, agrees: bool, **contenders: Callable[[], object]) -> Timing:
        """The contenders take turns. `moved` is the bytes that the job must read and write."""
        contenders["copy"] = self._copy
        for function in contenders.values():
            function()
        rounds = [[self._seconds_per_call(f) for f in contenders.values()] for _ in range(_ROUNDS)]
        seconds = dict(zip(contenders, map(median, zip(*rounds, strict=True)), strict=True))
        share = moved and (moved / seconds["ours"]) / (2 * self._size / seconds["copy"])
        return Timing(name, seconds, share, agrees)

    def _streaming(self, job: Workload, dtype: str) -> Iterator[Timing]:
        inputs = {
            name: torch.randn(shape, dtype=getattr(torch, dtype), device=self._device)
            for name, shape in job.shapes.items()
        }
        wrapped = {name: _wrapped(x) for name, x in inputs.items()}
        ours = partial(getattr(self._operators, job.operator), **wrapped, **job.options)
        compiled = torch.compile(job.formula, dynamic=False, fullgraph=True)
        (outputs, backward), expected = ours(), job.formula(*inputs.values())
        output_bytes = sum(y.nbytes for y in expected)
        yield self._time(
            job.operator + job.variant,
            sum(x.nbytes for x in inputs.values()) + output_bytes,
            _agree(outputs, expected),
            ours=ours,
            eager=partial(job.formula, *inputs.values()),
            compiled=partial(compiled, *inputs.values()),
        )
        if job.reread is None:
            return

        trained = {name: x.requires_grad_() for name, x in inputs.items() if name not in ("cos", "sin")}
        incoming = [torch.randn_like(y) for y in expected]
        our_backward = partial(backward, *map(_wrapped, incoming))
        eager_backward, compiled_backward = (
            partial(
                torch.autograd.grad, f(*inputs.values()), [*trained.values()], incoming, retain_graph=True
            )
            for f in (job.formula, compiled)
        )
        gradients = our_backward()
        yield self._time(
            f"{job.operator} backward",
            output_bytes + sum(inputs[name].nbytes for name in (*job.reread, *trained)),
            _agree([gradients[name] for name in trained], eager_backward()),
            ours=our_backward,
            eager=eager_backward,
            compiled=compiled_backward,
        )

    def _attention(self, job: Decoding, dtype: str) -> Timing:
        """Ours reads shuffled pages, and PyTorch a contiguous copy of them."""
        randn = partial(torch.randn, dtype=getattr(torch, dtype), device=self._device)
        count = job.rows * job.keys // job.page_size
        q = randn(job.rows, job.heads, job.head_dim)
        pages = [randn(count, job.kv_heads, job.page_size, job.head_dim) for _ in "kv"]
        table = torch.randperm(count, device=self._device).view(job.rows, -1)
        lengths = torch.full((job.rows,), job.keys, device=self._device)
        k, v = (x[table].transpose(1, 2).flatten(2, 3).contiguous() for x in pages)
        arguments: list[Any] = [_wrapped(x) for x in (q, *pages, table, lengths)]
        ours = partial(self._operators.paged_attention, *arguments)
        return self._time(
            f"paged_attention {job}",
            2 * q.nbytes + k.nbytes + v.nbytes,
            _agree(ours()[0], [decode_attention(q.float(), k.float(), v.float())]),
            ours=ours,
            eager=partial(decode_attention, q, k, v),
            compiled=partial(torch.compile(decode_attention, dynamic=False, fullgraph=True), q, k, v),
        )

    def _penalty(self, dtype: str) -> Timing:
        logits = torch.randn((64, 151936), dtype=getattr(torch, dtype), device=self._device)
        history, expected = torch.randint(151936, (64, 2048), device=self._device), logits.clone()
        ours = partial(self._operators.repetition_penalty_, _wrapped(logits), _wrapped(history))
        agrees = _agree(ours(2.0)[0], [repetition_penalty_(expected, history, 2.0)])
        compiled = torch.compile(repetition_penalty_, dynamic=False, fullgraph=True)
        return self._time(
            "repetition_penalty_",
            None,
            agrees,
            ours=partial(ours, 1.01),
            eager=partial(repetition_penalty_, expected, history, 1.01),
            compiled=partial(compiled, expected, history, 1.01),
        )

    def timings(self, dtype: str) -> Iterator[Timing]:
        for job in workloads(self._size // ITEM_SIZES[dtype]):
            yield from self._streaming(job, dtype)
        for decoding in DECODINGS:
            yield self._attention(decoding, dtype)
        yield self._penalty(dtype)
