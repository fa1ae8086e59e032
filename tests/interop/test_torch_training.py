"""The training example, on a tiny Llama-like model with random weights."""

import pytest
import torch
from torch import nn

import train_smollm2

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WIDTH, HIDDEN_WIDTH, VOCABULARY_SIZE = 8, 12, 11


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-2

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt() * self.weight


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, HIDDEN_WIDTH, bias=False)
        self.up_proj = nn.Linear(WIDTH, HIDDEN_WIDTH, bias=False)
        self.down_proj = nn.Linear(HIDDEN_WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class TinyLlama(nn.Module):
    """One layer, with one attention head and tied embeddings."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.attention_norm, self.mlp_norm, self.final_norm = Norm(), Norm(), Norm()
        self.attention, self.mlp = nn.Linear(WIDTH, 3 * WIDTH, bias=False), Mlp()

    def forward(self, tokens):
        x = self.embedding(tokens)
        heads = self.attention(self.attention_norm(x))[:, None].chunk(3, -1)
        x = x + nn.functional.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]
        x = x + self.mlp(self.mlp_norm(x))
        return self.final_norm(x) @ self.embedding.weight.T


def compute_loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())


def test_loss_and_gradients_match_the_original_model():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = TinyLlama()
        batches = [torch.randint(VOCABULARY_SIZE, (size, 5)) for size in (2, 3, 4)]
    converted_types = [type(module) for module in train_smollm2.convert_model(model).children()]
    assert converted_types.count(train_smollm2.RmsNorm) == 3
    assert train_smollm2.Mlp in converted_types
    results = list(train_smollm2.compare_training(model, compute_loss, batches, "aot_eager"))
    assert [(result.backend, result.graph_count) for result in results] == [
        ("torch", 0),
        ("torch", 1),
        ("numpy", 0),
        ("numpy", 1),
    ]
    assert all(
        max(result.loss_error, result.gradient_error) < 1e-5 and result.ok for result in results
    )
