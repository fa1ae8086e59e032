dialect: ge
sets:
  Floats: [float16, bfloat16, float32]
ops:
  Gelu:
    doc: |
      The GELU activation in its tanh form.

      y = x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))
    types: &floats {T: Floats}
    inputs:
      x: T[*S]
    outputs:
      y: T[*S]
    splits: S
    reference: opreg_ops.ge.references.activations:gelu
    backward: opreg_ops.ge.backwards.activations:gelu
    kernels: {torch: "opreg_ops.ge.torch_kernels.activations:gelu"}

  SwiGlu:
    doc: Split x in two along dim, and multiply the second half by the swish of the first.
    types: *floats
    inputs:
      x: T[*S]
    attrs:
      dim: {type: int, default: -1}
    outputs:
      y: T[*replace(S, dim, S[dim] // 2)]
    let:
      others: remove(S, dim)
    require:
      - S[dim] % 2 == 0
    splits: others
    reference: opreg_ops.ge.references.activations:swi_glu
    backward: opreg_ops.ge.backwards.activations:swi_glu
    kernels: {torch: "opreg_ops.ge.torch_kernels.activations:swi_glu"}

  SoftmaxV2:
    doc: exp(x), scaled to sum to 1 over some axes together.
    types:
      T: floating
      U:
        dtypes: floating
        rule: "'float32' if half_to_float and x.dtype == 'float16' else x.dtype"
    inputs:
      x: T[*S]
    attrs:
      axes: {type: "list[int]", default: [-1]}
      half_to_float: {type: bool, default: false, doc: Give float32 for a float16 input.}
    outputs:
      y: U[*S]
    let:
      others: remove(S, axes)
    require:
      - len(take(S, axes)) >= 1
    splits: others
    reference: opreg_ops.ge.references.activations:softmax_v2
    backward: opreg_ops.ge.backwards.activations:softmax_v2
    kernels: {torch: "opreg_ops.ge.torch_kernels.activations:softmax_v2"}

  RotaryPositionEmbedding:
    doc: Rotate pairs of elements along the last dim, as y = x * cos + partner(x) * sin.
    types: *floats
    inputs:
      x: T[B, S, N, D]
      cos: {type: "T[*C, D]", doc: Its first three dims are those of x or 1.}
      sin: T[*C, D]
    attrs:
      mode:
        type: int
        default: 0
        choices: [0, 1, 2, 3]
        doc: |
          What is paired: the two halves (0), neighbours (1), the two quarters of each half (2), or
          neighbours, which then go to the two halves of y (3).
    outputs:
      y: T[B, S, N, D]
    require:
      - len(C) == 3 and broadcast(C, [B, S, N]) == [B, S, N]
      - D % (4 if mode == 2 else 2) == 0
    splits: [B, S, N]
    reference: opreg_ops.ge.references.activations:rotary_position_embedding
    backward: opreg_ops.ge.backwards.activations:rotary_position_embedding
    kernels: {torch: "opreg_ops.ge.torch_kernels.activations:rotary_position_embedding"}
