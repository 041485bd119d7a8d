"""`unfold` and `fold`."""

from torch import Tensor

from torchnnx._base.window import Padding, Sizes
from torchnnx._core.redirection import Ready
from torchnnx._ops.columns.public import col2im, col2im_window, im2col, im2col_window
from torchnnx.functional._stand_in import check_rank, sizes, stands_in


@stands_in
def _unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Padding = 0, stride: Sizes = 1
) -> Ready[Tensor]:
    check_rank("unfold", "input", input, 3, 4)
    arguments = input, sizes("unfold", "kernel_size", kernel_size, 2), stride, padding, dilation
    im2col_window(*arguments)
    return lambda: im2col(*arguments)


@stands_in
def _fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Padding = 0,
    stride: Sizes = 1,
) -> Ready[Tensor]:
    check_rank("fold", "input", input, 2, 3)
    output_size = sizes("fold", "output_size", output_size, 2)
    arguments = input, output_size, kernel_size, stride, padding, dilation
    col2im_window(*arguments)
    return lambda: col2im(*arguments)
