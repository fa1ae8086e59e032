dialect: shard
ops:
  update_halo:
    doc: |
      A copy of a local tensor whose halos hold the nearest elements of the neighbours' cores.

      Dims go from last to first, each with the halos of those already done, which fills the
      corners. Nothing wraps: a halo at the edge of the grid keeps its elements.
    types: {T: storable}
    inputs:
      destination: T[*S]
      halo_sizes: {type: "int64[]", holds: scalar, dynamic: true}
    attrs:
      grid: {type: symbol, refers: shard.grid}
      split_axes: GridAxesArray
      static_halo_sizes:
        type: list[int | None]
        default: []
        min: 0
        storage: i64
        doc: For each cut dim in turn, the size of the halo before the core and of the one after it.
    outputs:
      result: T[*S]
    require: [&not_scalar {rule: len(S) >= 1, message: the tensor needs at least one dim}]
    effect: collective
    moves_data: true
    infer: opreg_ops.shard.references.halos:infer_update_halo
    verify: opreg_ops._common.verification:verify_same_type
    reference: opreg_ops.shard.references.halos:update_halo
    kernels: {torch: "opreg_ops.shard.torch_kernels.halos:update_halo"}
