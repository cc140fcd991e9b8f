"""The row and column of each image patch, for 2-D RoPE."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks


def grid_positions(grid_thw: Tensor | np.ndarray | Sequence[Sequence[int]], merge_size: int = 1) -> Tensor:
    """The (row, column) of every patch, [patches, 2], for grids of (frames, rows, columns).

    Patches come in squares of `merge_size`, as from Qwen2-VL's processor; 1 is PaddleOCR-VL's row order.
    """
    checks.integer("merge_size", merge_size, 1)
    grids = np.atleast_2d(grid_thw.numpy() if isinstance(grid_thw, Tensor) else grid_thw)
    positions = [np.empty((0, 2), np.int64)]
    if grids.size and (grids.shape[1:] != (3,) or grids.dtype.kind not in "iu" or grids.min() < 0):
        raise ValueError(f"grid_thw is {grids.tolist()}; expected (frames, rows, columns) for each image")
    for frames, rows, columns in grids.reshape(-1, 3).tolist():
        if rows % merge_size or columns % merge_size:
            raise ValueError(
                f"grid_thw holds {rows} x {columns} patches; expected multiples of merge_size, {merge_size}"
            )
        squares = (2, rows // merge_size, merge_size, columns // merge_size, merge_size)
        frame = np.indices((rows, columns)).reshape(squares).transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        positions.append(np.tile(frame, (frames, 1)))
    return paddle.to_tensor(np.concatenate(positions))
