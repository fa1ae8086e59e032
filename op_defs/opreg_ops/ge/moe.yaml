dialect: ge
sets:
  Floats: [float16, bfloat16, float32]
ops:
  MoeGatingTopK:
    doc: |
      Choose k experts for each token.

      The scores are the softmax or sigmoid of x. With bias added, they pick the best k_group groups
      of experts, and then the best k experts in those; of equal ones, the first. y is the scores of
      those experts without the bias, times routed_scaling_factor. Sigmoid scores are first divided
      by their sum plus eps. Not covered: renorm.
    types: &floats {T: Floats}
    inputs:
      x: T[N, E]
      bias: {type: "T[E]", optional: true}
    attrs:
      k: {type: int, min: 1}
      k_group: {type: int, default: 1, min: 1}
      group_count: {type: int, default: 1, min: 1}
      group_select_mode:
        type: int
        default: 0
        choices: [0, 1]
        doc: Rank a group by its best score (0), or by the sum of its best two (1).
      renorm: {type: int, default: 0}
      norm_type: {type: int, default: 0, choices: [0, 1], doc: Softmax (0) or sigmoid (1).}
      out_flag:
        type: bool
        default: false
        doc: Whether a device must fill out. The reference always does.
      routed_scaling_factor: {type: float, default: 1.0}
      eps: {type: float, default: 1e-20}
    outputs:
      y: T[N, k]
      expert_idx: {type: "int32[N, k]", ties: out, doc: The best expert comes first.}
      out: {type: "float32[N, E]", doc: "Every score, without the bias."}
    require:
      - {rule: renorm == 0, message: renorm is not covered}
      - E % group_count == 0
      - k_group <= group_count
      - k <= E // group_count * k_group
      - group_select_mode == 0 or E // group_count >= 2
    splits: N
    reference: opreg_ops.ge.references.moe:moe_gating_top_k
    backward: opreg_ops.ge.backwards.moe:moe_gating_top_k
    kernels: {torch: "opreg_ops.ge.torch_kernels.moe:moe_gating_top_k"}

  MoeInitRouting:
    doc: Copy each token once for each of its K experts, and sort the copies by expert, stably.
    types: *floats
    inputs:
      x: T[N, H]
      row_idx:
        type: int32[N, K]
        valid: {min: 0, max: N * K - 1, unique: true}
        doc: Numbers the copies. Copy r is of token r % N.
      expert_idx: int32[N, K]
    attrs:
      active_num:
        type: int
        min: 0
        doc: Keep only the first active_num * K sorted copies. 0 keeps them all.
    outputs:
      expanded_x: T[(N if active_num == 0 else min(N, active_num)) * K, H]
      expanded_row_idx: {type: "int32[N * K]", doc: Where each copy is after sorting.}
      expanded_expert_idx: {type: "int32[N * K]", doc: The expert of each sorted copy.}
    reference: opreg_ops.ge.references.moe:moe_init_routing
    backward: opreg_ops.ge.backwards.moe:moe_init_routing
    kernels: {torch: "opreg_ops.ge.torch_kernels.moe:moe_init_routing"}

  MoeFinalizeRouting:
    doc: |
      Add the weighted results of each token's K experts to x1 and x2.

      Expert k of token i adds scales[i, k] * (expanded_x[expanded_row_idx[k * N + i]] + its bias).
    types: *floats
    inputs:
      expanded_x: T[N * K, H]
      x1: T[N, H]
      x2: {type: "T[N, H]", optional: true}
      bias: {type: "T[E, H]", doc: One row for each expert.}
      scales: T[N, K]
      expanded_row_idx: {type: "int32[N * K]", valid: {min: 0, max: N * K - 1}}
      expanded_expert_idx:
        type: int32[N, K]
        valid: {min: 0, max: E - 1}
        doc: The experts of each token.
    outputs:
      y: T[N, H]
    splits: H
    reference: opreg_ops.ge.references.moe:moe_finalize_routing
    backward: opreg_ops.ge.backwards.moe:moe_finalize_routing
    kernels: {torch: "opreg_ops.ge.torch_kernels.moe:moe_finalize_routing"}
