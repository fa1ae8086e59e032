"""A mixture-of-experts feed-forward block, traced once for any number of tokens.

Run it to compare the graph with the same block in torch.
"""

import numpy as np

import opreg
from opreg_ops import ge, relax

HIDDEN, INNER, EXPERTS, TOP_K = 32, 48, 4, 2

_random = np.random.default_rng(0)
GAMMA, ROUTER, UP, DOWN, BIAS = (
    _random.normal(scale=0.3, size=shape).astype(np.float32)
    for shape in [
        (HIDDEN,),
        (HIDDEN, EXPERTS),
        (EXPERTS, HIDDEN, 2 * INNER),
        (EXPERTS, INNER, HIDDEN),
        (EXPERTS, HIDDEN),
    ]
)


def block(x, row_idx):
    normed = ge.rms_norm(x, GAMMA).y
    weights, experts, _ = ge.moe_gating_top_k(ge.mat_mul_v3(normed, ROUTER), k=TOP_K)
    expanded, row_indices, sorted_experts = ge.moe_init_routing(
        normed, row_idx, experts, active_num=0
    )
    rows = relax.expand_dims(expanded, axis=1)
    hidden = ge.swi_glu(ge.batch_mat_mul_v3(rows, ge.gather_v2(UP, sorted_experts, 0)))
    rows = ge.batch_mat_mul_v3(hidden, ge.gather_v2(DOWN, sorted_experts, 0))
    results = relax.squeeze(rows, axis=1)
    return ge.moe_finalize_routing(results, x, None, BIAS, weights, row_indices, experts)


graph = opreg.trace(
    block,
    opreg.TensorType("float32", ("tokens", HIDDEN)),
    opreg.TensorType("int32", ("tokens", TOP_K)),
)


def run_in_opreg(x):
    return graph(x, np.arange(len(x) * TOP_K, dtype=np.int32).reshape(TOP_K, len(x)).T)


def run_in_torch(x):
    import torch

    x, gamma, router, up, down, bias = map(torch.from_numpy, (x, GAMMA, ROUTER, UP, DOWN, BIAS))
    normed = torch.nn.functional.rms_norm(x, [HIDDEN], gamma, 1e-6)
    weights, experts = (normed @ router).softmax(-1).topk(TOP_K)
    y = x.clone()
    for expert in range(EXPERTS):
        tokens, choice = torch.where(experts == expert)
        gate, value = (normed[tokens] @ up[expert]).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * value) @ down[expert] + bias[expert]
        y[tokens] += weights[tokens, choice, None] * result
    return y.numpy()


if __name__ == "__main__":
    print(graph)
    for tokens in (0, 1, 7, 100):
        x = _random.normal(size=(tokens, HIDDEN)).astype(np.float32)
        np.testing.assert_allclose(
            run_in_opreg(x), run_in_torch(x), rtol=1e-4, atol=1e-5, strict=True
        )
        print(f"{tokens} tokens: equal to torch")
