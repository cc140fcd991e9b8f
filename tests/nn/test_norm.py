import paddle

from paddle_fusion.nn import RMSNorm
from tests.nn.oracle import assert_close, tensor, wide


def test_normalises_with_and_without_a_residual_and_trains():
    norm, x, residual = RMSNorm(2, eps=0), tensor([[3, 4]]), tensor([[2, 8]])
    assert list(norm.state_dict()) == ["weight"]
    norm.weight.set_value(paddle.to_tensor([1.0, 2.0]))
    assert_close(norm(x), wide(x) / 12.5**0.5 * [1, 2])
    normed, total = norm(x, residual)
    assert total.tolist() == [[5, 12]]
    normed.sum().backward()
    assert_close(norm.weight.grad, wide(total)[0] / 84.5**0.5)
