"""A patched layer's forward: runs the verified fused implementation if it applies, or else the original."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial

import paddle
from paddle.nn import Layer

from paddle_fusion.core.amp import is_amp_on
from paddle_fusion.core.tensors import TENSOR_TYPES, in_the_graph, is_auto_parallel, needs_gradient
from paddle_fusion.integrations.forms.form import Call, Form, NotVerified
from paddle_fusion.integrations.overrides import installed, with_forward, with_replaced
from paddle_fusion.integrations.recompute import Path, repeatable
from paddle_fusion.integrations.verify.case import Verified
from paddle_fusion.integrations.verify.isolation import isolated
from paddle_fusion.integrations.verify.verifier import Verifier
from paddle_fusion.native.framework import ONLY_CPU_EXISTS
from paddle_fusion.nn.conversions import paddle_would_convert
from paddle_fusion.nn.model_linears import is_complex

_checked: ContextVar[set[Verified] | None] = ContextVar("checked", default=None)


@contextmanager
def already_checked(layers: Iterable[Verified]) -> Iterator[None]:
    """Their guards are not checked again, until an original forward runs: that may change anything."""
    token = _checked.set(set(layers))
    try:
        yield
    finally:
        _checked.reset(token)


def known_run() -> object:
    """Names the current `already_checked` context, while only known code has run in it. Otherwise None."""
    return _checked.get() or None


def _check_again() -> None:
    if layers := _checked.get():
        layers.clear()


class FusedForward:
    """Guards watch one model's objects, so a copy of the model is verified anew, at its first call."""

    def __init__(self, verified: Verified, for_copies: Verifier, parts: dict[str, Form]) -> None:
        """`parts` has the forms of the sublayers, by path, from which the layer's own were made."""
        self._parts = parts
        self._verified: Verified | None = verified
        self._forms = list(dict.fromkeys(form for _, form in verified.proof.probes))
        self._for_copies, self._is_new_copy = for_copies, False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_verified": None, "_is_new_copy": True}

    def __call__(
        self, layer: Layer, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        form, call = self.form_for(layer, args, kwargs)
        path = Path.ORIGINAL
        if form is not None and call is not None:
            path = Path.FUSED if form.accepts(layer, call) else Path.ASIDE
        if paddle.is_grad_enabled():
            path = repeatable(layer, path)
        if form is None or call is None or path is Path.ORIGINAL:
            _check_again()
            return original(*args, **kwargs)
        if path is Path.FUSED:
            if self._keeps_its_input(call):
                call.x = call.x.clone()
            try:
                return form.run(layer, call)
            except NotVerified as stop:
                original = partial(type(layer).forward, _with_tables(layer, stop.rotary, stop.tables))
        _check_again()
        with form.stepping_aside(layer, call):
            return original(*args, **kwargs)

    def _keeps_its_input(self, call: Call) -> bool:
        """For backward. The original may keep a copy instead, which leaves its caller free to write to it.

        Plain code may copy any input, and Paddle's ops copy a strided one.
        """
        return (
            paddle.is_grad_enabled()
            and paddle.in_dynamic_mode()
            and not (call.is_known and call.x.is_contiguous())
            and self._verified is not None
            and needs_gradient(call.x, *self._verified.weights())
        )

    def form_for(
        self, layer: Layer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Form, Call] | tuple[None, None]:
        """The form that is verified for such a call. It may still not accept this one."""
        verified = self.verified(layer)
        if verified is None:
            return None, None
        if not paddle.in_dynamic_mode():
            args = tuple(map(in_the_graph, args))
            kwargs = {name: in_the_graph(x) for name, x in kwargs.items()}
        call = verified.signature.bind(args, kwargs, verified.proof.is_known)
        if call is None or not isinstance(call.x, TENSOR_TYPES) or is_complex(call.x):
            return None, None
        if is_auto_parallel(*call.tensors(), *verified.parameters()):
            return None, None
        if not ONLY_CPU_EXISTS and _may_convert(verified, call):
            return None, None
        case = verified.case_for(layer, call, call.x.dtype, layer.training)
        if case is None or any(weight.dtype != call.x.dtype for weight in verified.plain_weights()):
            return None, None
        call.convention = case.convention
        return case.form, call

    def verified(self, layer: Layer) -> Verified | None:
        """None if the layer has changed since."""
        if self._is_new_copy:
            self._verify_copy(layer)
        if self._verified is None or self._verified in (_checked.get() or ()):
            return self._verified
        return self._verified if self._verified.holds(layer) else None

    def _verify_copy(self, layer: Layer) -> None:
        with isolated():
            for part in reversed(Layer.sublayers(layer, include_self=True)):
                if (fused := fused_forward(part)) and fused._is_new_copy:
                    fused._verified = fused._verified_again(part)
                    fused._is_new_copy = False

    def _verified_again(self, layer: Layer) -> Verified | None:
        """The copy may have been changed in any way since, so that its forms no longer fit or even run."""
        sublayers = dict(layer.named_sublayers(remove_duplicate=False))
        for path, form in self._parts.items():
            part = self._for_copies.verified.get(sublayers.get(path))  # type: ignore[arg-type]
            if part is None or part.form != form:
                return None
        with suppress(Exception):
            return self._for_copies.verify(layer, self._forms)
        return None


def _may_convert(verified: Verified, call: Call) -> bool:
    arguments = call.tensors()
    if is_amp_on():
        if not call.is_known:  # it was traced without AMP, and may switch it off for a part that a form calls
            return True
        caches = call.get("use_cache") or call.get("past_key_value") is not None
        if caches and any(x.is_floating_point() and x.dtype != call.x.dtype for x in arguments):
            return True  # wider tables may promote the keys
    return paddle_would_convert(call.x, verified.weights(), arguments)


def _with_tables(layer: Layer, rotary: Layer | None, tables: object) -> Layer:
    """A copy whose rotary layer gives these tables. The real one may keep state, and has run already."""
    if rotary is None:
        return layer
    paths = [path for path, x in layer.named_sublayers(remove_duplicate=False) if x is rotary]
    return with_replaced(layer, dict.fromkeys(paths, with_forward(rotary, lambda *_, **__: tables)))


def fused_forward(layer: Layer) -> FusedForward | None:
    return installed(layer, "forward", FusedForward)
