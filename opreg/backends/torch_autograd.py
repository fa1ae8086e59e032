"""Makes backward raise where a computation was not recorded by autograd.

Note [unrecorded computations]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
A reference, a C kernel or a Triton kernel reads and writes memory without autograd's knowledge.
Its outputs would count as constants, and every gradient upstream would silently be wrong or None.
Raising in the forward pass would forbid inference on a model whose parameters require grad. So each
such output gets an extra edge to a node that raises, and that node has edges to the inputs whose
gradient is lost. Autograd runs the node only if it needs the gradient of one of those inputs.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node, get_gradient_edge, increment_version

from opreg.numerics.formatted import get_storage, map_storage
from opreg.support.errors import BackendError


class Edge(NamedTuple):
    """The input of an autograd node that receives the gradient of one tensor."""

    node: Node
    input_index: int


class _RaiseInBackward(torch.autograd.Function):
    """Return an empty token that depends on the inputs, and whose backward raises."""

    @staticmethod
    def forward(context: Any, message: str, *inputs: Tensor) -> Tensor:
        context.message = message
        return torch.empty(0, dtype=torch.float32, device=inputs[0].device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise BackendError(context.message)


class _DependOnToken(torch.autograd.Function):
    """Return a tensor unchanged, but for an edge to the token."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, token: Tensor, in_place: bool) -> Tensor:
        if in_place:
            context.mark_dirty(tensor)
            return tensor
        # Unlike the tensor itself or a view of it, this may later be modified in place.
        return tensor.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0], None, None


def get_tensors(values: Iterable[object]) -> list[Tensor]:
    """Return the torch tensors among `values`, and the storage of those that are formatted."""
    return [array for array in map(get_storage, values) if isinstance(array, Tensor)]


def is_differentiable(tensor: object) -> bool:
    """Return whether `tensor` is a torch tensor with elements that can have a gradient."""
    if not isinstance(tensor, Tensor):
        return False
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def has_tangent(tensor: Tensor) -> bool:
    """Return whether `tensor` is a dual tensor of forward-mode differentiation."""
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def get_base(tensor: Tensor) -> Tensor:
    """Return the tensor whose history an in-place update of `tensor` rewrites."""
    base = tensor._base  # noqa: SLF001
    return tensor if base is None else base


def get_version(tensor: Tensor) -> int | None:
    """Return the version counter of `tensor`; an inference tensor has none."""
    return None if tensor.is_inference() else tensor._version  # noqa: SLF001


def get_edge(tensor: Tensor) -> Edge:
    """Return the gradient edge of a tensor that requires grad."""
    if (node := tensor.grad_fn) is not None:
        return Edge(node, tensor.output_nr)
    return Edge(get_gradient_edge(tensor).node, 0)


def find_reachable_edges(outputs: Iterable[Tensor], targets: Collection[Edge]) -> set[Edge]:
    """Return the `targets` that a backward pass from `outputs` reaches before any other target."""
    reached: set[Edge] = set()
    visited: set[Node] = set()
    pending: deque[tuple[Any, int]] = deque(map(get_edge, outputs))
    while pending and len(reached) < len(targets):
        node, index = edge = pending.popleft()
        if edge in targets:
            reached.add(Edge(node, index))
        elif node is not None and node not in visited:
            visited.add(node)
            # The first edge of `copy_` leads to the overwritten value, whose gradient is zero.
            is_copy = type(node).__name__ == "CopyBackwards"
            pending.extend(node.next_functions[1:] if is_copy else node.next_functions)
    return reached


def make_raising_token(message: str, inputs: Iterable[Tensor]) -> Tensor:
    """Return a token for `attach_token`, through which the gradient of `inputs` raises."""
    token: Tensor = _RaiseInBackward.apply(message, *inputs)
    return token


def attach_token(tensor: Tensor, token: Tensor, in_place: bool) -> Tensor:
    """Return `tensor` with an edge to `token`; see Note [unrecorded computations]."""
    result: Tensor = _DependOnToken.apply(tensor, token, in_place)
    return result


def replace_tensors(values: Iterable[object], replacements: Mapping[int, Tensor]) -> list[object]:
    """Replace each array in `values` whose id is in `replacements`, keeping its format."""
    return [
        map_storage(lambda array: replacements[id(array)], value)
        if replacements.get(id(get_storage(value)), get_storage(value)) is not get_storage(value)
        else value
        for value in values
    ]


def block_gradients(
    description: str, inputs: Sequence[object], outputs: Sequence[object], mutated: Sequence[object]
) -> list[object]:
    """Implement `Arrays.block_gradients`."""
    written = get_tensors(mutated)
    increment_version(written)
    sources = [tensor for tensor in get_tensors(inputs) if tensor.requires_grad]
    if not sources or not torch.is_grad_enabled():
        return list(outputs)
    message = f"{description}: cannot compute a gradient, as autograd did not record this call"
    token = make_raising_token(message, sources)
    replacements: dict[int, Tensor] = {}
    for tensors, in_place in ((written, True), (get_tensors(outputs), False)):
        for tensor in filter(is_differentiable, tensors):
            if id(tensor) not in replacements:
                replacements[id(tensor)] = attach_token(tensor, token, in_place)
    return replace_tensors(outputs, replacements)
