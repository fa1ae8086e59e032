dialect: relax
ops:
  index_put:
    doc: A copy of data with result[indices] = values. Of two equal indices, the last wins.
    types: &any_dtype {T: storable}
    inputs:
      data: T[*S]
      indices:
        type: integer
        dynamic: true
        valid: {min: "-S[i]", max: "S[i] - 1"}
        doc: One for each dim. They broadcast together.
      values: {type: "T[*V]", doc: It broadcasts to the indices.}
    attrs:
      accumulate: {type: bool, default: false, doc: "Add every value, and do not replace."}
    outputs:
      result: T[*S]
    let:
      picked: broadcast([index.shape for index in indices])
    require:
      - {rule: len(indices) == len(S), message: each dim needs one index tensor}
      - broadcast(V, picked) == picked
      - not accumulate or data.dtype != 'string'
    moves_data: true
    reference: opreg_ops.relax.references.scatters:index_put
    backward: opreg_ops.relax.backwards.scatters:index_put
    kernels: {torch: "opreg_ops.relax.torch_kernels.scatters:index_put"}

  scatter_elements:
    doc: |
      A copy of data with result[indices[i, j], j] = updates[i, j] for axis 0.

      Of two equal indices, the last wins. A reduction takes in the element of data and every
      update to it; the mean of integers is rounded down, and min and max pass on NaN.
    types: *any_dtype
    inputs:
      data: T[*S]
      indices: {type: "integer[*I]", valid: {min: "-S[axis]", max: "S[axis] - 1"}}
      updates: T[*I]
    attrs:
      axis: {type: int, default: 0}
      reduction: {type: str, default: update, choices: [update, add, mul, mean, min, max]}
    outputs:
      result: T[*S]
    require:
      - len(I) == len(S)
      - &valid_axis {rule: -len(S) <= axis < len(S), message: the axis is out of range}
      - rule: all(I[j] <= S[j] for j in range(len(S)) if j != wrap(axis, len(S)))
        message: off the axis, indices must be no larger than data
      - &reducible
        rule: reduction == 'update' or data.dtype != 'string' and (reduction not in ['min', 'max']
          or data.dtype not in ['complex32', 'complex64', 'complex128'])
        message: this reduction has no meaning for the dtype
      - reduction != 'mean' or data.dtype != 'bool'
    moves_data: true
    reference: opreg_ops.relax.references.scatters:scatter_elements
    backward: opreg_ops.relax.backwards.scatters:scatter_elements
    kernels: {torch: "opreg_ops.relax.torch_kernels.scatters:scatter_elements"}

  scatter_nd:
    doc: A copy of data with one slice updated for each tuple of K indices, as in scatter_elements.
    aliases: {tvm: relax.attrs.ScatterNDAttrs}
    types: *any_dtype
    inputs:
      data: T[*S]
      indices:
        type: integer[*I, K]
        valid: {min: "[-d for d in S[:K]]", max: "[d - 1 for d in S[:K]]"}
      updates: T[*U]
    attrs:
      reduction: {type: str, default: update, choices: [update, add, mul, min, max]}
    outputs:
      result: T[*S]
    let:
      piece: S[K:]
    require:
      - K <= len(S)
      - U == [*I, *S[K:]]
      - *reducible
    splits: piece
    moves_data: true
    reference: opreg_ops.relax.references.scatters:scatter_nd
    backward: opreg_ops.relax.backwards.scatters:scatter_nd
    kernels: {torch: "opreg_ops.relax.torch_kernels.scatters:scatter_nd"}

  slice_scatter:
    doc: A copy of input_tensor with src in the slice start:end:step, as Python reads that.
    types: *any_dtype
    inputs:
      input_tensor: T[*S]
      src: T[*U]
      start: {type: "integer[]", values: true}
      end: {type: "integer[]", values: true}
      step: {type: "integer[]", values: true}
    attrs:
      axis: {type: int, default: 0}
    outputs:
      result: T[*S]
    let:
      first: max(start.value + S[axis], 0) if start.value < 0 else min(start.value, S[axis])
      stop: max(end.value + S[axis], 0) if end.value < 0 else min(end.value, S[axis])
      length: max(ceil_div(stop - first, step.value), 0)
      others: remove(S, axis)
    require:
      - *valid_axis
      - step.value >= 1
      - rule: U == replace(S, axis, length)
        message: src must have the shape of the slice
    splits: others
    moves_data: true
    reference: opreg_ops.relax.references.scatters:slice_scatter
    backward: opreg_ops.relax.backwards.scatters:slice_scatter
    kernels: {torch: "opreg_ops.relax.torch_kernels.scatters:slice_scatter"}

  one_hot:
    doc: |
      on_value where the position along a new axis is the index, and off_value elsewhere.

      An index outside 0 to depth - 1, a negative one included, gives off_value throughout.
    types: *any_dtype
    inputs:
      indices: integer[*S]
      on_value: T[]
      off_value: T[]
    attrs:
      depth: {type: int, min: 1}
      axis: {type: int, default: -1, doc: Where the new dim is in the result.}
    outputs:
      result: T[*insert(S, axis, depth)]
    splits: S
    moves_data: true
    reference: opreg_ops.relax.references.scatters:one_hot
    backward: opreg_ops.relax.backwards.scatters:one_hot
    kernels: {torch: "opreg_ops.relax.torch_kernels.scatters:one_hot"}
