import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.native import loader


@pytest.fixture(autouse=True)
def _seeded():
    paddle.seed(0)


@pytest.fixture(params=["paddle", "baseline", "avx2", "avx512"])
def kernels(request):
    """The `paddle` backend, then the `cpu` backend on each instruction set."""
    if request.param == "paddle":
        with pf.use_backend("paddle"):
            yield "paddle"
        return
    set_isa = request.getfixturevalue("set_isa")
    if request.param not in loader.supported_isas():
        pytest.skip(f"this CPU has no {request.param}")
    set_isa(request.param)
    with pf.use_backend("cpu"):
        yield "cpu"
