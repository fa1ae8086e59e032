dialect: tensor
ops:
  dim:
    doc: The size of one dim.
    inputs:
      source: storable[*S]
      index: {type: index, values: true}
    outputs:
      result: index
    require: [len(S) >= 1, 0 <= index.value < len(S)]
    moves_data: true
    interfaces:
      FoldOpInterface: {fold: "opreg_ops.tensor.references.queries:fold_dim"}
      SliceOpInterface: {get_slice: "opreg_ops.tensor.references.queries:get_empty_slice"}
    reference: opreg_ops.tensor.references.queries:dim

  extract:
    doc: One element, as a scalar.
    types: {T: storable}
    inputs:
      tensor: T[*S]
      indices: {type: index, dynamic: true}
    outputs:
      result: {type: T, holds: scalar}
    require: [len(indices) == len(S)]
    moves_data: true
    interfaces:
      SliceOpInterface: {get_slice: "opreg_ops.tensor.references.queries:get_extracted_element"}
    verify: opreg_ops._common.verification:verify_ranked
    reference: opreg_ops.tensor.references.queries:extract
