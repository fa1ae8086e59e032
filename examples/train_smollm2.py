"""Train through opreg ops: SmolLM2-135M, cut to two layers, with its norms and MLPs replaced.

The loss and every parameter's gradient are compared with the original model's, eagerly and under
torch.compile, on the torch kernels and on the NumPy reference. This needs `transformers`, and
downloads 270 MB on its first run. The exit status is 1 if a comparison fails.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import opreg
from opreg_ops import ge

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M"
TOLERANCE = 1e-4
"""The largest error allowed in a tensor, relative to its largest element."""

type ComputeLoss = Callable[[nn.Module, Tensor], Tensor]


class RmsNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = original.weight, original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return ge.rms_norm(x, self.weight, epsilon=self.epsilon).y


class Mlp(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = original.gate_proj, original.up_proj
        self.down_proj = original.down_proj

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(end_dim=-2)
        gate = ge.mat_mul_v3(rows, self.gate_proj.weight, transpose_x2=True)
        up = ge.mat_mul_v3(rows, self.up_proj.weight, transpose_x2=True)
        hidden = ge.swi_glu(ge.concat_v2([gate, up], -1, N=2))
        return ge.mat_mul_v3(hidden, self.down_proj.weight, transpose_x2=True).view(x.shape)


def convert_model(original: nn.Module) -> nn.Module:
    """Return a copy of a Llama model whose norms and MLPs call opreg ops."""
    model = copy.deepcopy(original)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if hasattr(child, "variance_epsilon"):
                setattr(parent, name, RmsNorm(child))
            elif hasattr(child, "gate_proj"):
                setattr(parent, name, Mlp(child))
    return model


class Comparison(NamedTuple):
    """The largest errors of one configuration, over all batches."""

    backend: str
    is_compiled: bool
    graph_count: int
    loss_error: float
    gradient_error: float

    @property
    def ok(self) -> bool:
        is_close = self.loss_error <= TOLERANCE and self.gradient_error <= TOLERANCE
        return is_close and self.graph_count == int(self.is_compiled)


class GraphCounter:
    """A backend for torch.compile that counts the graphs which another backend completes."""

    def __init__(self, compiler: str) -> None:
        self._compile_graph = torch._dynamo.lookup_backend(compiler)  # noqa: SLF001
        self.graph_count = 0

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        compiled = self._compile_graph(graph, inputs)  # This may restart the trace, by raising.
        self.graph_count += 1
        return compiled


def measure_error(actual: Tensor, expected: Tensor) -> Tensor:
    return ((actual - expected).abs().max() / expected.abs().max()).detach()


def compare_training(
    original: nn.Module, compute_loss: ComputeLoss, batches: list[Tensor], compiler: str
) -> Iterator[Comparison]:
    """Run a training step on each batch, with `original` and with its converted copy."""
    model = convert_model(original)
    names = [name for name, _ in original.named_parameters()]
    parameters = [model.get_parameter(name) for name in names]
    for backend, is_compiled in (
        ("torch", False),
        ("torch", True),
        ("numpy", False),
        ("numpy", True),
    ):
        counter, run_model = GraphCounter(compiler), compute_loss
        if is_compiled:
            run_model = torch.compile(compute_loss, backend=counter, fullgraph=True, dynamic=True)
        loss_errors, gradient_errors = [], []
        for tokens in batches:
            expected_loss = compute_loss(original, tokens)
            expected = torch.autograd.grad(expected_loss, list(original.parameters()))
            with opreg.backend(backend):
                loss = run_model(model, tokens)
            loss_errors.append(measure_error(loss, expected_loss))
            gradient_errors += map(measure_error, torch.autograd.grad(loss, parameters), expected)
        # Unlike Python's max, torch's propagates NaN.
        errors = [torch.stack(values).max().item() for values in (loss_errors, gradient_errors)]
        yield Comparison(backend, is_compiled, counter.graph_count, *errors)


def compute_language_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens, use_cache=False).logits
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def main() -> int:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    model.model.layers = model.model.layers[:2]
    model.config.num_hidden_layers = 2
    tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(__doc__, return_tensors="pt").input_ids[0]
    batches = [tokens[: size * 12].view(size, 12).clone() for size in (2, 4, 5)]
    compiler = sys.argv[1] if sys.argv[1:] else "aot_eager"
    print(f"{len(list(model.parameters()))} parameters, batch sizes 2, 4 and 5, {compiler}")
    has_failure = False
    for result in compare_training(model, compute_language_loss, batches, compiler):
        mode = f"compiled into {result.graph_count} graph" if result.is_compiled else "eager"
        print(
            f"{result.backend}, {mode}: loss error {result.loss_error:.1e}, "
            f"gradient error {result.gradient_error:.1e}: {'ok' if result.ok else 'FAILED'}"
        )
        has_failure |= not result.ok
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main())
