dialect: shard
ops:
  sharding:
    doc: |
      Say how a tensor lies on a grid. Grid axes that cut no dim replicate it.

      Without offsets, each of k shards gets size // k, and the last size % k get one more.
    inputs:
      dynamic_sharded_dims_offsets: &sizes {type: "int64[]", holds: scalar, dynamic: true}
      dynamic_halo_sizes: *sizes
    attrs:
      grid: {type: symbol, refers: shard.grid}
      split_axes: GridAxesArray
      static_sharded_dims_offsets:
        type: list[int | None]
        default: []
        min: 0
        storage: i64
        doc: For each cut dim in turn, where each shard starts and then where the last one ends.
      static_halo_sizes:
        type: list[int | None]
        default: []
        min: 0
        storage: i64
        doc: For each cut dim in turn, the size of the halo before the core and of the one after it.
    outputs:
      result: Sharding
    moves_data: true
    infer: opreg_ops.shard.references.annotations:infer_sharding
    reference: opreg_ops.shard.references.annotations:sharding

  get_sharding:
    doc: The sharding of a tensor that is the result of `shard`.
    inputs:
      source: storable
    outputs:
      result: Sharding
    moves_data: true
    interfaces:
      FoldOpInterface: {fold: "opreg_ops.shard.references.annotations:fold_get_sharding"}
    verify: opreg_ops._common.verification:verify_ranked
    reference: opreg_ops.shard.references.annotations:get_sharding
    kernels: {torch: "opreg_ops.shard.references.annotations:get_sharding"}

  shard_shape:
    doc: The size of each dim of a tensor on one device, without halos.
    inputs:
      dims_dynamic: &indices {type: index, dynamic: true}
      sharding: Sharding
      device_dynamic: *indices
    attrs:
      dims: {type: "list[int | None]", min: 0, storage: i64, doc: The shape of the whole tensor.}
      device:
        type: list[int | None]
        min: 0
        storage: i64
        doc: A coordinate for each axis of the grid, or else just the rank.
    outputs:
      result: {type: index, dynamic: true, count: len(dims)}
    moves_data: true
    infer: opreg_ops.shard.references.annotations:infer_shard_shape
    verify: opreg_ops.shard.references.annotations:verify_shard_shape
    reference: opreg_ops.shard.references.annotations:shard_shape

  shard:
    doc: The same tensor, with a note for opreg.sharding.partition on how it is to lie.
    types: {T: storable}
    inputs:
      src: T[*S]
      sharding: Sharding
    attrs:
      annotate_for_users:
        type: bool
        default: false
        storage: unit
        doc: The note says what the result's users need, and not how src is produced.
    outputs:
      result: T[*S]
    moves_data: true
    verify: opreg_ops.shard.references.annotations:verify_shard
    reference: opreg_ops.shard.references.annotations:shard
    kernels: {torch: "opreg_ops.shard.references.annotations:shard"}
