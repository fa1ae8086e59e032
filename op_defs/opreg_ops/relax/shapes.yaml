dialect: relax
ops:
  concat:
    doc: Join tensors along an existing axis.
    types: &any_dtype {T: storable}
    inputs:
      tensors: {type: T, dynamic: true}
    attrs:
      axis: {type: int | None, default: 0, doc: None is for tensors of rank 1.}
    outputs:
      result: T[*insert(others, along, sum(t.shape[along] for t in tensors))]
    let:
      along: 0 if axis is None else axis
      others: common(remove(t.shape, along) for t in tensors)
    require:
      - &some_tensors {rule: len(tensors) >= 1, message: there are no inputs}
      - axis is not None or all(t.rank == 1 for t in tensors)
    splits: others
    moves_data: true
    reference: opreg_ops.relax.references.shapes:concat
    backward: opreg_ops.relax.backwards.shapes:concat
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:concat"}

  expand_dims:
    doc: Add dims of size 1.
    types: *any_dtype
    inputs:
      x: T[*S]
    attrs:
      axis: {type: "int | list[int]", doc: Where the new dims are in the result.}
    outputs:
      result: T[*insert(S, axis, 1)]
    splits: S
    moves_data: true
    reference: opreg_ops.relax.references.shapes:expand_dims
    backward: opreg_ops.relax.backwards.shapes:expand_dims
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:expand_dims"}

  layout_transform:
    doc: Store each element x[i] at result[index_map(i)].
    types: *any_dtype
    inputs:
      x: T[*S]
    attrs:
      index_map:
        type: index_map
        examples:
          - (i, j) -> (j, i)
          - (i, j) -> (j // 4, i, j % 4)
          - (i, j) -> (i + j, j)
          - (i, j, k) -> (k, i, j)
        doc: Text such as "(i) -> (i // 4, i % 4)", or a lambda. It may permute, split and fuse axes.
      pad_value:
        type: bool | int | float | None
        default: null
        examples: [1]
        doc: Fills the cells that nothing maps to. None is zero.
      axis_separators:
        type: list[int] | None
        default: null
        min: 0
        doc: The result's axes at which a new physical axis starts. They change no value.
      input_axis_separators:
        type: list[int] | None
        default: null
        min: 0
        doc: The same for x.
    outputs:
      result: T[*mapped]
    let:
      mapped: remap(S, index_map)
    require:
      - axis_separators is None or sorted(axis_separators) == axis_separators
        and all(a <= len(mapped) for a in axis_separators)
      - input_axis_separators is None or sorted(input_axis_separators) == input_axis_separators
        and all(a <= len(S) for a in input_axis_separators)
    moves_data: true
    reference: opreg_ops.relax.references.shapes:layout_transform
    backward: opreg_ops.relax.backwards.shapes:layout_transform
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:layout_transform"}

  permute_dims:
    doc: Reorder the dims.
    types: *any_dtype
    inputs:
      x: T[*S]
    attrs:
      axes:
        type: list[int] | None
        default: null
        doc: For each dim of the result, the dim of x. None reverses them.
    outputs:
      result: T[*(S[::-1] if axes is None else take(S, axes))]
    require: [axes is None or len(axes) == len(S)]
    splits: S
    moves_data: true
    reference: opreg_ops.relax.references.shapes:permute_dims
    backward: opreg_ops.relax.backwards.shapes:permute_dims
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:permute_dims"}

  split:
    doc: Cut a tensor into pieces along an axis.
    types: *any_dtype
    inputs:
      x: T[*S]
    attrs:
      indices_or_sections:
        type: int | list[int]
        min: 0
        doc: |
          A number of pieces, all but the last of which have size ceil(n / pieces); or the points
          at which to cut, which are clamped to the size n.
      axis: {type: int, default: 0}
    outputs:
      results:
        type: T
        dynamic: true
        count: len(cuts) + 1 if is_list(cuts) else cuts
        shape: >-
          [*replace(S, axis,
            (size if i == len(cuts) else min(cuts[i], size)) - (min(cuts[i - 1], size) if i > 0 else 0)
            if is_list(cuts) else piece if i < cuts - 1 else size - piece * i)]
    let:
      cuts: indices_or_sections
      size: S[axis]
      piece: 0 if is_list(cuts) else ceil_div(size, cuts)
      others: remove(S, axis)
    require:
      - rule: sorted(cuts) == cuts if is_list(cuts) else cuts >= 1
        message: cut points must not decrease, and there must be at least one piece
      - rule: is_list(cuts) or piece * (cuts - 1) <= size
        message: the last piece would have a negative size
    splits: others
    moves_data: true
    reference: opreg_ops.relax.references.shapes:split
    backward: opreg_ops.relax.backwards.shapes:split
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:split"}

  squeeze:
    doc: Drop dims of size 1.
    types: *any_dtype
    inputs:
      x: T[*S]
    attrs:
      axis: {type: "int | list[int] | None", default: null, doc: None drops every dim of size 1.}
    outputs:
      result: T[*([d for d in S if d != 1] if axis is None else remove(S, axis))]
    require:
      - rule: axis is None or all(d == 1 for d in take(S, axis))
        message: only a dim of size 1 can be dropped
    splits: S
    moves_data: true
    reference: opreg_ops.relax.references.shapes:squeeze
    backward: opreg_ops.relax.backwards.shapes:squeeze
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:squeeze"}

  stack:
    doc: Join tensors of one shape along a new axis.
    types: *any_dtype
    inputs:
      tensors: {type: "T[*S]", dynamic: true}
    attrs:
      axis: {type: int | None, default: 0, doc: Where the new dim is in the result. None is 0.}
    outputs:
      result: T[*insert(S, 0 if axis is None else axis, len(tensors))]
    require: [*some_tensors]
    splits: S
    moves_data: true
    reference: opreg_ops.relax.references.shapes:stack
    backward: opreg_ops.relax.backwards.shapes:stack
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:stack"}

  repeat:
    doc: Repeat each element, with its copies side by side.
    types: *any_dtype
    inputs:
      data: T[*S]
    attrs:
      repeats: {type: int, min: 0}
      axis: {type: int | None, default: null, doc: None flattens the tensor first.}
    outputs:
      result: T[*([prod(S) * repeats] if axis is None else replace(S, axis, S[axis] * repeats))]
    splits: S
    moves_data: true
    reference: opreg_ops.relax.references.shapes:repeat
    backward: opreg_ops.relax.backwards.shapes:repeat
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:repeat"}

  tile:
    doc: Repeat the whole tensor along each axis.
    types: *any_dtype
    inputs:
      data: T[*S]
    attrs:
      repeats:
        type: int | list[int]
        min: 0
        doc: The shorter of this and the shape is padded with ones on the left.
    outputs:
      result: T[*[sizes[j] * times[j] for j in range(rank)]]
    let:
      rank: max(len(S), len(as_list(repeats)))
      sizes: "[*ones(rank - len(S)), *S]"
      times: "[*ones(rank - len(as_list(repeats))), *as_list(repeats)]"
    splits: S
    moves_data: true
    reference: opreg_ops.relax.references.shapes:tile
    backward: opreg_ops.relax.backwards.shapes:tile
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:tile"}

  flip:
    doc: Reverse the order along one axis.
    types: *any_dtype
    inputs:
      data: T[*S]
    attrs:
      axis: int
    outputs:
      result: T[*S]
    let:
      others: remove(S, axis)
    require:
      - {rule: -len(S) <= axis < len(S), message: the axis is out of range}
    splits: others
    moves_data: true
    reference: opreg_ops.relax.references.shapes:flip
    backward: opreg_ops.relax.backwards.shapes:flip
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:flip"}

  meshgrid:
    doc: Spread each vector over the grid that they all span.
    types: *any_dtype
    inputs:
      tensors: {type: "T[_]", dynamic: true}
    attrs:
      indexing:
        type: str | None
        default: ij
        choices: [ij, xy]
        doc: xy swaps the first two dims of the grid. None is ij.
    outputs:
      results:
        type: T[*([sizes[1], sizes[0], *sizes[2:]] if indexing == 'xy' and len(sizes) > 1 else sizes)]
        dynamic: true
        count: len(tensors)
    let:
      sizes: "[t.shape[0] for t in tensors]"
    require: [*some_tensors]
    splits: sizes
    moves_data: true
    reference: opreg_ops.relax.references.shapes:meshgrid
    backward: opreg_ops.relax.backwards.shapes:meshgrid
    kernels: {torch: "opreg_ops.relax.torch_kernels.shapes:meshgrid"}
