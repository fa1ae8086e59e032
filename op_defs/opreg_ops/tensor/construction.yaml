dialect: tensor
ops:
  empty:
    doc: A tensor whose elements are unspecified in MLIR. Here they are zero.
    inputs:
      dynamicSizes: &indices {type: index, dynamic: true}
    outputs:
      result: {type: storable, declared: true}
    moves_data: true
    infer: opreg_ops.tensor.references.construction:infer_empty
    reference: opreg_ops.tensor.references.construction:empty

  splat:
    doc: A tensor with one scalar everywhere.
    types: {T: storable}
    inputs:
      input: {type: T, holds: scalar}
      dynamicSizes: *indices
    outputs:
      aggregate: {type: T, declared: true}
    moves_data: true
    infer: opreg_ops.tensor.references.construction:infer_splat
    reference: opreg_ops.tensor.references.construction:splat

  cast:
    doc: The same tensor, with a more or less static shape in its type.
    types: {T: storable}
    inputs:
      source: T[*S]
    outputs:
      dest: {type: "T[*S]", declared: true}
    moves_data: true
    reference: opreg_ops.tensor.references.construction:cast
