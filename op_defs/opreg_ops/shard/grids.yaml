dialect: shard
ops:
  grid:
    doc: Name a grid of devices, which are the ranks in row-major order.
    traits: [symbol, pure]
    attrs:
      sym_name: str
      shape:
        type: list[int | None]
        min: 1
        storage: i64
        doc: A None is the size that the job's number of ranks leaves.
    require:
      - {rule: len(shape) >= 1, message: a grid has at least one axis}

  grid_shape:
    doc: The size of each listed grid axis.
    attrs: &query
      grid: &grid {type: symbol, refers: shard.grid}
      axes: {type: "list[int]", default: [], min: 0, storage: i16, doc: An empty list means all.}
    outputs: &answers
      result: {type: index, dynamic: true, count: len(axes) if len(axes) > 0 else len(grid.shape)}
    require: &query_axes
      - {rule: all(a < len(grid.shape) for a in axes), message: the grid has no such axis}
      - {rule: "len(take(grid.shape, axes)) == len(axes)", message: an axis is listed twice}
    interfaces:
      FoldOpInterface: {fold: "opreg_ops.shard.references.grids:fold_grid_shape"}
    reference: opreg_ops.shard.references.grids:grid_shape

  process_multi_index:
    doc: This device's coordinate on each listed grid axis.
    attrs: *query
    outputs: *answers
    require: *query_axes
    reference: opreg_ops.shard.references.grids:process_multi_index

  process_linear_index:
    doc: This device's row-major number, which is its rank.
    attrs:
      grid: *grid
    outputs:
      result: index
    reference: opreg_ops.shard.references.grids:process_linear_index

  neighbors_linear_indices:
    doc: The ranks one position below and one above a device, or -1 at an edge.
    inputs:
      device: {type: index, dynamic: true, doc: A coordinate for each axis of the grid.}
    attrs:
      grid: *grid
      split_axes: {type: "list[int]", min: 0, storage: i16, doc: The axes that give the position.}
    outputs:
      neighbor_down: index
      neighbor_up: index
    require:
      - {rule: len(device) == len(grid.shape), message: a device has a coordinate for each axis}
      - {rule: all(a < len(grid.shape) for a in split_axes), message: the grid has no such axis}
      - {rule: "len(take(grid.shape, split_axes)) == len(split_axes)", message: an axis is listed twice}
    reference: opreg_ops.shard.references.grids:neighbors_linear_indices
