dialect: shard
ops:
  all_gather:
    doc: Join the group's tensors in position order, on every device.
    types: &any_dtype {T: storable}
    inputs: &input
      input: T[*S]
    attrs:
      grid: &grid {type: symbol, refers: shard.grid}
      grid_axes: &grid_axes {type: "list[int]", default: [], min: 0, storage: i16}
      gather_axis: &axis {type: int, min: 0, storage: index}
    outputs:
      result: T[*replace(S, gather_axis, S[gather_axis] * group_size)]
    let: &group
      group_size: prod(take(grid.shape, grid_axes))
    require:
      - &on_grid
        rule: all(a < len(grid.shape) for a in grid_axes)
        message: the grid has no such axis
      - &distinct
        rule: len(take(grid.shape, grid_axes)) == len(grid_axes)
        message: an axis is listed twice
      - &gather_axis {rule: gather_axis < len(S), message: the axis is out of range}
    effect: collective
    moves_data: true
    interfaces: &alone
      FoldOpInterface: {fold: "opreg_ops.shard.references.collectives:fold_single_device_group"}
    verify: &ranked opreg_ops._common.verification:verify_ranked
    reference: opreg_ops.shard.references.collectives:all_gather
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:all_gather"}

  all_reduce:
    doc: |
      Reduce the group's tensors elementwise, in position order, on every device.

      Each is first cast to the result's dtype. NaN wins in max and min.
    types: &cast
      T: storable
      U: {dtypes: storable, default: T}
    inputs: *input
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      reduction: &reduction
        type: ReductionKind | function
        default: sum
        doc: A function gets the result so far and the next tensor.
    outputs:
      result: U[*S]
    require: [*on_grid, *distinct]
    effect: collective
    moves_data: true
    interfaces: *alone
    verify: opreg_ops.shard.references.collectives:verify_reduction
    reference: opreg_ops.shard.references.collectives:all_reduce
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:all_reduce"}

  all_slice:
    doc: The piece of its own tensor at this device's position. Nothing is sent.
    types: *any_dtype
    inputs: *input
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      slice_axis: *axis
    outputs:
      result: T[*replace(S, slice_axis, S[slice_axis] // group_size)]
    let: *group
    require:
      - *on_grid
      - *distinct
      - {rule: slice_axis < len(S), message: the axis is out of range}
      - {rule: "S[slice_axis] % group_size == 0", message: the axis does not divide into equal pieces}
    moves_data: true
    interfaces: *alone
    verify: *ranked
    reference: opreg_ops.shard.references.collectives:all_slice
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:all_slice"}

  all_to_all:
    doc: Cut each tensor into a piece for each position, and join the pieces that this device gets.
    types: *any_dtype
    inputs: *input
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      split_axis: *axis
      concat_axis: *axis
    outputs:
      result: >-
        T[*(S if split_axis == concat_axis else replace(piece, concat_axis, S[concat_axis] * group_size))]
    let:
      group_size: prod(take(grid.shape, grid_axes))
      piece: replace(S, split_axis, S[split_axis] // group_size)
    require:
      - *on_grid
      - *distinct
      - {rule: split_axis < len(S) and concat_axis < len(S), message: an axis is out of range}
      - {rule: "S[split_axis] % group_size == 0", message: the axis does not divide into equal pieces}
    effect: collective
    moves_data: true
    interfaces: *alone
    verify: *ranked
    reference: opreg_ops.shard.references.collectives:all_to_all
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:all_to_all"}

  broadcast:
    doc: The root's tensor, on every device.
    types: *any_dtype
    inputs: &from_root
      input: {type: "T[*S]", undefined: true, doc: Only the root's elements matter.}
      root_dynamic: &indices {type: index, dynamic: true}
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      root: &device
        type: list[int | None]
        min: 0
        storage: i64
        doc: A coordinate for each of grid_axes.
    outputs: &same
      result: T[*S]
    require: [*on_grid, *distinct]
    effect: collective
    moves_data: true
    interfaces: *alone
    infer: &infer_device opreg_ops.shard.references.collectives:infer_device
    verify: &same_type opreg_ops._common.verification:verify_same_type
    reference: opreg_ops.shard.references.collectives:broadcast
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:broadcast"}

  gather:
    doc: What all_gather gives, on the root. It is undefined on the other devices.
    types: *any_dtype
    inputs: &to_root
      input: T[*S]
      root_dynamic: *indices
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      gather_axis: *axis
      root: *device
    outputs:
      result: {type: "T[*replace(S, gather_axis, S[gather_axis] * group_size)]", undefined: true}
    let: *group
    require: [*on_grid, *distinct, *gather_axis]
    effect: collective
    moves_data: true
    interfaces: *alone
    infer: *infer_device
    verify: *ranked
    reference: opreg_ops.shard.references.collectives:gather
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:gather"}

  recv:
    doc: The next tensor that the source has sent to this device.
    types: *any_dtype
    inputs:
      input: {type: "T[*S]", undefined: true, doc: Only its type matters.}
      source_dynamic: *indices
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      source:
        type: list[int | None]
        required: false
        min: 0
        storage: i64
        doc: A coordinate for each of grid_axes. Without it, any device of the group will do.
    outputs: *same
    require:
      - *on_grid
      - *distinct
      - &not_scalar {rule: len(S) >= 1, message: the tensor needs at least one dim}
    effect: collective
    moves_data: true
    infer: *infer_device
    verify: *same_type
    reference: opreg_ops.shard.references.collectives:recv
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:recv"}

  reduce:
    doc: What all_reduce gives, on the root. It is undefined on the other devices.
    types: *cast
    inputs: *to_root
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      reduction: *reduction
      root: *device
    outputs:
      result: {type: "U[*S]", undefined: true}
    require: [*on_grid, *distinct]
    effect: collective
    moves_data: true
    interfaces: *alone
    infer: *infer_device
    verify: opreg_ops.shard.references.collectives:verify_reduce
    reference: opreg_ops.shard.references.collectives:reduce
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:reduce"}

  reduce_scatter:
    doc: The piece at this device's position of what all_reduce gives.
    types: *cast
    inputs: *input
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      reduction: *reduction
      scatter_axis: &scatter_axis {type: int, min: 0, storage: index, alias: scatter_dim}
    outputs:
      result: U[*replace(S, scatter_axis, S[scatter_axis] // group_size)]
    let: *group
    require: &scatters
      - *on_grid
      - *distinct
      - {rule: scatter_axis < len(S), message: the axis is out of range}
      - {rule: "S[scatter_axis] % group_size == 0", message: the axis does not divide into equal pieces}
    effect: collective
    moves_data: true
    interfaces: *alone
    verify: opreg_ops.shard.references.collectives:verify_reduction
    reference: opreg_ops.shard.references.collectives:reduce_scatter
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:reduce_scatter"}

  scatter:
    doc: The piece at this device's position of the root's tensor.
    types: *any_dtype
    inputs: *from_root
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      scatter_axis: *scatter_axis
      root: *device
    outputs:
      result: T[*replace(S, scatter_axis, S[scatter_axis] // group_size)]
    let: *group
    require: *scatters
    effect: collective
    moves_data: true
    interfaces: *alone
    infer: *infer_device
    verify: *ranked
    reference: opreg_ops.shard.references.collectives:scatter
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:scatter"}

  send:
    doc: Send a tensor without waiting, and return it. Those for one device arrive in order.
    types: *any_dtype
    inputs:
      input: T[*S]
      destination_dynamic: *indices
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      destination: *device
    outputs: *same
    require: [*on_grid, *distinct, *not_scalar]
    effect: collective
    moves_data: true
    infer: *infer_device
    verify: *same_type
    reference: opreg_ops.shard.references.collectives:send
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:send"}

  shift:
    doc: The tensor of the device whose coordinate on shift_axis is this one's minus offset.
    types: *any_dtype
    inputs: *input
    attrs:
      grid: *grid
      grid_axes: *grid_axes
      shift_axis: {type: int, min: 0, storage: index, doc: One of grid_axes.}
      offset: {type: int, storage: i64}
      rotate:
        type: bool
        default: false
        storage: unit
        doc: Wrap around. Otherwise the result is undefined where there is no such device.
    outputs:
      result: {type: "T[*S]", undefined: true}
    require:
      - *on_grid
      - *distinct
      - *not_scalar
      - {rule: shift_axis in grid_axes, message: shift_axis must be one of grid_axes}
    effect: collective
    moves_data: true
    verify: *ranked
    reference: opreg_ops.shard.references.collectives:shift
    kernels: {torch: "opreg_ops.shard.torch_kernels.collectives:shift"}
