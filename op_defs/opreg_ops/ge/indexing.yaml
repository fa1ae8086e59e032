dialect: ge
sets:
  Float8: [hifloat8, float8_e5m2, float8_e4m3fn]
ops:
  GatherV2:
    doc: |
      Gather slices of x along an axis.

      Not covered: is_preprocessed.
    types:
      T: [RealNumberType, QuantifiedType, complex64, complex128, bool, string,
          float8_e5m2, float8_e4m3fn, float8_e8m0fnu]
    inputs:
      x: T[*S]
      indices:
        type: IndexNumberType[*I]
        valid: {min: "-S[along] if negative_index_support else 0", max: "S[along] - 1"}
      axis: {type: IndexNumberType, values: true, doc: One number.}
    attrs:
      batch_dims:
        type: int
        default: 0
        doc: The leading dims that x and indices share. A negative one counts in indices.
      is_preprocessed: {type: bool, default: false}
      negative_index_support:
        type: bool
        default: false
        doc: Let a negative index count from the end. Otherwise it is refused.
    outputs:
      y: T[*S[:along], *I[batch:], *S[along + 1:]]
    let:
      along: wrap(axis.value, len(S))
      batch: batch_dims + len(I) if batch_dims < 0 else batch_dims
      others: remove(S, along)
    require:
      - {rule: not is_preprocessed, message: is_preprocessed is not covered}
      - 0 <= batch <= min(along, len(I))
      - S[:batch] == I[:batch]
    splits: [others, I]
    moves_data: true
    reference: opreg_ops.ge.references.indexing:gather_v2
    backward: opreg_ops.ge.backwards.indexing:gather_v2
    kernels: {torch: "opreg_ops.ge.torch_kernels.indexing:gather_v2"}

  ScatterNdUpdate:
    doc: Replace one slice of var for each tuple of K indices. Of two equal tuples, the last wins.
    types: {T: [BasicType, bool, Float8]}
    inputs:
      var: T[*S]
      indices:
        type: IndexNumberType[*I, K]
        valid: {min: 0, max: "[d - 1 for d in S[:K]]"}
      updates: T[*U]
    attrs:
      use_locking: {type: bool, default: false, doc: Changes no result.}
    outputs:
      var:
    require:
      - 1 <= K <= len(S)
      - U == [*I, *S[K:]]
    moves_data: true
    reference: opreg_ops.ge.references.indexing:scatter_nd_update
    backward: opreg_ops.ge.backwards.indexing:scatter_nd_update
    kernels: {torch: "opreg_ops.ge.torch_kernels.indexing:scatter_nd_update"}
