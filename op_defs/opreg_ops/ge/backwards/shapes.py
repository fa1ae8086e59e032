"""Concatenation and format conversion."""

from torch import Tensor

from opreg.model.layouts import PERMUTED_FORMATS, get_logical_order
from opreg_ops._common.torch_formats import TensorOrFormatted, from_logical, get_format, to_logical
from opreg_ops._common.torch_gradients import Gradients, Shape
from opreg_ops.relax.backwards.shapes import concat


def concat_v2(grad_y: Tensor, x_shape: tuple[Shape, ...], concat_dim: Tensor) -> Gradients:
    return {"x": concat(grad_y, x_shape, axis=int(concat_dim.item()))["tensors"]}


def trans_data(
    grad_dst: TensorOrFormatted, src: TensorOrFormatted, *, src_format: str
) -> Gradients:
    gradient = to_logical(grad_dst)
    if isinstance(src, Tensor) and src_format in PERMUTED_FORMATS:
        return {
            "src": gradient.movedim(tuple(range(src.ndim)), tuple(get_logical_order(src_format)))
        }
    return {"src": from_logical(gradient, get_format(src), getattr(src, "c0", None))}
