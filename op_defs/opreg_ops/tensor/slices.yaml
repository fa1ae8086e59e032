dialect: tensor
ops:
  extract_slice:
    doc: |
      The elements at offset + i * stride, for each i below size, in each dim.

      The result's type may leave out dims whose static size is 1.
    types: {T: storable}
    inputs:
      source: T
      offsets: &indices {type: index, dynamic: true}
      sizes: *indices
      strides: *indices
    attrs: &slice
      static_offsets: {type: "list[int | None]", min: 0, storage: i64}
      static_sizes: {type: "list[int | None]", min: 0, storage: i64}
      static_strides: {type: "list[int | None]", storage: i64}
    outputs:
      result: {type: T, declared: true}
    moves_data: true
    interfaces:
      EvaluateOpInterface: {evaluator: "opreg_ops.tensor.references.slices:make_extract_evaluator"}
      SliceOpInterface: {get_slice: "opreg_ops.tensor.references.slices:get_extracted_box"}
    infer: opreg_ops.tensor.references.slices:infer_extract
    verify: opreg_ops.tensor.references.slices:verify_slice
    reference: opreg_ops.tensor.references.slices:extract_slice

  insert_slice:
    doc: A copy of dest with source in one slice.
    types: {T: storable}
    inputs: &insertion
      source: T
      dest: T[*S]
      offsets: *indices
      sizes: *indices
      strides: *indices
    attrs: *slice
    outputs:
      result: T[*S]
    moves_data: true
    infer: opreg_ops.tensor.references.slices:infer_insert
    verify: opreg_ops.tensor.references.slices:verify_insert
    reference: opreg_ops.tensor.references.slices:insert_slice

  parallel_insert_slice:
    doc: Write source into one slice of an output of the surrounding parallel loop.
    types: {T: storable}
    parent: InParallelOpInterface
    inputs: *insertion
    attrs: *slice
    interfaces:
      ParallelCombiningOpInterface:
        get_updated_destinations: opreg_ops.tensor.references.slices:get_destinations
        get_iterating_parent: opreg_ops.tensor.references.slices:get_enclosing_loop
      EvaluateOpInterface: {evaluator: "opreg_ops.tensor.references.slices:make_insert_evaluator"}
    infer: opreg_ops.tensor.references.slices:infer_insert
    verify: opreg_ops.tensor.references.slices:verify_insert
