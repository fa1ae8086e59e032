dialect: relax
ops:
  reverse_sequence:
    doc: Reverse the start of each sequence in a batch.
    types: &any_dtype {T: storable}
    inputs:
      data: T[*S]
      seq_lengths:
        type: IndexNumberType[B]
        doc: How many elements of each sequence to reverse. It is clamped to what there is.
    attrs:
      seq_axis: {type: int, default: 1}
      batch_axis: {type: int, default: 0}
    outputs:
      result: T[*S]
    let:
      others: remove(S, seq_axis)
    require:
      - wrap(seq_axis, len(S)) != wrap(batch_axis, len(S))
      - S[batch_axis] == B
    splits: others
    moves_data: true
    reference: opreg_ops.relax.references.gathers:reverse_sequence
    backward: opreg_ops.relax.backwards.gathers:reverse_sequence
    kernels: {torch: "opreg_ops.relax.torch_kernels.gathers:reverse_sequence"}

  gather_elements:
    doc: |
      Pick one element for each index: result[i, j] = data[indices[i, j], j] for axis 0.

      In this and the other gathers and scatters, a negative index counts from the end.
    types: *any_dtype
    inputs:
      data: T[*S]
      indices: {type: "integer[*I]", valid: {min: "-S[axis]", max: "S[axis] - 1"}}
    attrs:
      axis: {type: int, default: 0}
    outputs:
      result: T[*I]
    let:
      picks: I[axis]
    require:
      - len(I) == len(S)
      - {rule: -len(S) <= axis < len(S), message: the axis is out of range}
      - rule: all(I[j] <= S[j] for j in range(len(S)) if j != wrap(axis, len(S)))
        message: off the axis, indices must be no larger than data
    splits: picks
    moves_data: true
    reference: opreg_ops.relax.references.gathers:gather_elements
    backward: opreg_ops.relax.backwards.gathers:gather_elements
    kernels: {torch: "opreg_ops.relax.torch_kernels.gathers:gather_elements"}

  gather_nd:
    doc: Pick one slice of data for each tuple of K indices.
    aliases: {tvm: relax.attrs.GatherNDAttrs}
    types: *any_dtype
    inputs:
      data: T[*S]
      indices:
        type: int64[*I, K]
        valid:
          min: "[-d for d in S[batch_dims:batch_dims + K]]"
          max: "[d - 1 for d in S[batch_dims:batch_dims + K]]"
    attrs:
      batch_dims: {type: int, default: 0, min: 0, doc: The leading dims that data and indices share.}
    outputs:
      result: T[*I, *S[batch_dims + K:]]
    let:
      piece: S[batch_dims + K:]
    require:
      - batch_dims <= len(I)
      - batch_dims + K <= len(S)
      - S[:batch_dims] == I[:batch_dims]
    splits: [I, piece]
    moves_data: true
    reference: opreg_ops.relax.references.gathers:gather_nd
    backward: opreg_ops.relax.backwards.gathers:gather_nd
    kernels: {torch: "opreg_ops.relax.torch_kernels.gathers:gather_nd"}
