"""Calls both bindings directly with spoilt arguments: `python -m tests.native.mutate ROUNDS`.

Each call is described on stderr before it is made, so that a crash names its cause.
"""

import faulthandler
import json
import math
import random
import sys
from collections import defaultdict
from contextlib import suppress
from functools import partial

import numpy as np
import paddle

from paddle_fusion.backends import native as backend
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops import native
from tests.native import workload
from tests.native.signatures import custom_ops

HUGE = 2**40
INTEGERS = [0, 1, 2, 3, -1, -2, 17, 2**30, 2**31 - 1, -(2**31), HUGE, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1.0, 2.0, 1e-45, 3e38, math.inf, -math.inf, math.nan]
WORDS = ["", "bshd", "bhsd", "sbhd", "thd", "swiglu", "identity", "relu", "%s%n"]
DTYPES = ["float32", "bfloat16", "float16", "float64", "int8", "uint8", "int32", "int64", "bool"]
REFUSALS = (ValueError, TypeError, IndexError, OverflowError, MemoryError)

choose = random.Random(0)


def tensors_in(arguments):
    if isinstance(arguments, list | tuple):
        return [x for item in arguments for x in tensors_in(item)]
    return [arguments] if isinstance(arguments, paddle.Tensor) else []


def as_tuples(x):
    return tuple(map(as_tuples, x)) if isinstance(x, list) else x


def detached(x):
    if isinstance(x, paddle.Tensor):
        copy = x.detach().clone()
        copy.stop_gradient = x.stop_gradient
        return copy
    return [detached(y) for y in x] if isinstance(x, list | tuple) else x


def module_entry(op, input_count):
    def call(*arguments):
        inputs, options = as_tuples(list(arguments[:input_count])), as_tuples(list(arguments[input_count:]))
        flat = all(x is None or isinstance(x, paddle.Tensor) for x in inputs)
        if op.backward and flat and any(not x.stop_gradient for x in tensors_in(inputs)):
            return native.run_with_gradient(op, inputs, options)
        return op.forward(inputs, options)

    return call


ENTRIES, EXPORTED = {}, custom_ops()


def valid_calls():
    """Entry name -> the argument lists, with small tensors, that the package itself would pass to it."""
    calls, route = defaultdict(list), backend._route

    def add(name, entry, arguments):
        if all(0 < math.prod(x.shape) < 3000 for x in tensors_in(arguments)):
            ENTRIES[name] = entry
            calls[name].append(detached(arguments))

    def recording(run, op, inputs, options, wanted=1):
        name = op.forward.__name__
        custom_op = partial(paddle._C_ops._run_custom_op, f"paddle_fusion_{name}")
        if f"paddle_fusion_{name}" in EXPORTED:
            add(f"paddle_fusion_{name}", custom_op, op.exported(inputs, options))
        add(name, module_entry(op, len(inputs)), inputs + options)
        return run(op, inputs, options, wanted)

    backend._route = lambda call: partial(recording, route(call))
    workload.run("float32")
    for weight_dtype in ("bfloat16", "int8"):
        weight, format = paddle.randn([5, 19]), kernels.weight_format(weight_dtype, False)
        data, scales, _ = kernels.pack((weight,), (format,))
        add("pack", module_entry(native.NativeOp(kernels.pack), 1), (weight, format))
        add("unpack", module_entry(native.NativeOp(kernels.unpack), 1), ((format, data, scales, 5, 19),))
    return calls


def filled(shape, dtype, value=1):
    return paddle.to_tensor(np.full(shape, value)).astype(dtype)


def spoilt_tensor(x):
    shape, dtype = list(x.shape), x.dtype
    axis = choose.randrange(len(shape)) if shape else 0
    before, size, after = shape[:axis], shape[axis] if shape else 1, shape[axis + 1 :]
    if math.prod(max(size, 1) for size in shape) > 10**5:
        return filled([2], dtype)

    def with_bad_value():
        values = np.array(x.astype("int64" if x.is_integer() else "float32").numpy())
        values.flat[choose.randrange(values.size)] = choose.choice(INTEGERS if x.is_integer() else FLOATS)
        return paddle.to_tensor(values).astype(dtype)

    ways = [
        lambda: None,
        lambda: paddle.Tensor(),
        lambda: filled(shape, choose.choice(DTYPES)),
        lambda: filled([], dtype),
        lambda: filled([*before, *after], dtype),
        lambda: filled([*before, 1, size, *after][:9], dtype),
        lambda: filled([*[1] * 9, *shape][-9:], dtype),
        lambda: filled(shape[::-1], dtype),
        lambda: filled([*before, choose.choice([0, 1, size // 2, size + 1, 2 * size]), *after], dtype),
        lambda: paddle.empty([*before, 0, *after][:-1] + [HUGE] * bool(after) + [0] * (not after), dtype),
        lambda: paddle.empty([HUGE, *shape[1:-1], 0], dtype),
    ]
    if 0 not in shape:
        ways += [with_bad_value, with_bad_value, lambda: filled([*shape[-5:], 2], dtype)[..., 0]]
    return choose.choice(ways)()


def spoilt(x):
    if isinstance(x, paddle.Tensor):
        return spoilt_tensor(x) if x._is_initialized() else filled([2], "float32")
    if isinstance(x, list):
        at = choose.randrange(len(x) or 1)
        middle = [] if not x else choose.choice([[], [x[at]] * 2, [spoilt(x[at])], [spoilt(x[at])]])
        return [y for y in (*x[:at], *middle, *x[at + 1 :]) if y is not None]
    if x is None:
        return filled(
            [choose.choice([0, 1, 2, 8]) for _ in range(choose.randrange(5))], choose.choice(DTYPES)
        )
    if not isinstance(x, int | float | str):  # a bound decoder
        return choose.choice([None, 0])
    choices = {bool: [not x], float: FLOATS, str: WORDS}.get(type(x))
    return choose.choice(choices or [*INTEGERS, x % HUGE - 1, x % HUGE + 1])


def resized(arguments):
    """Changes one size in every tensor at once, which gets past checks that compare shapes."""
    old = choose.choice([size for x in tensors_in(arguments) for size in x.shape])
    new = choose.choice([0, 0, 1, old + 1])

    def resize(x):
        if isinstance(x, paddle.Tensor) and old in x.shape:
            return filled([new if size == old else size for size in x.shape], x.dtype, not x.is_integer())
        return [resize(y) for y in x] if isinstance(x, list) else new if type(x) is int and x == old else x

    return resize(arguments)


def surely_wrong(arguments):
    """One argument at a time: a dtype that no op takes, an unknown word, indices far out of range."""
    for i, x in enumerate(arguments):
        wrong = ["no such word"] if isinstance(x, str) else []
        if isinstance(x, paddle.Tensor):
            wrong.append(filled(x.shape, "complex64"))
            if x.dtype in (paddle.int32, paddle.int64) and x.shape != [1]:  # a seed may be anything
                wrong.append(filled(x.shape, x.dtype, 2**31 - 1))
        yield from ([*arguments[:i], y, *arguments[i + 1 :]] for y in wrong)


def described(x):
    if isinstance(x, paddle.Tensor):
        return f"{x.dtype.name.lower()}{list(x.shape)}" if x._is_initialized() or x.shape else "Tensor()"
    return f"[{', '.join(map(described, x))}]" if isinstance(x, list) else repr(x)


def is_refused(name, arguments):
    """An accepted call is differentiated too, from some of its outputs."""
    print(name, described(arguments), file=sys.stderr, flush=True)
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        outputs = ENTRIES[name](*arguments)
    except REFUSALS:
        return True
    live = [y for y in outputs if y is not None and not y.stop_gradient and y._is_initialized()]
    if live and any(not x.stop_gradient for x in tensors_in(arguments)):
        chosen = choose.sample(live, choose.randint(1, len(live)))
        with suppress(*REFUSALS, RuntimeError, OSError):
            paddle.autograd.backward(chosen, [paddle.ones_like(y) for y in chosen])
    return False


def main(rounds):
    report = {}
    for name, calls in sorted(valid_calls().items()):
        wrong = [x for arguments in choose.choices(calls, k=4) for x in surely_wrong(arguments)]
        report[name] = {"accepted": [described(x) for x in wrong if not is_refused(name, x)], "refused": 0}
        for _ in range(rounds):
            arguments = list(choose.choice(calls))
            whole = choose.random() < 0.3
            arguments = resized(arguments) if whole else arguments
            for at in choose.choices(
                range(len(arguments)), k=choose.choice([0, 1] if whole else [1, 1, 2, 3])
            ):
                arguments[at] = spoilt(arguments[at])
            report[name]["refused"] += is_refused(name, arguments)
    print(json.dumps(report))


if __name__ == "__main__":
    faulthandler.enable()
    main(int(sys.argv[1]))
