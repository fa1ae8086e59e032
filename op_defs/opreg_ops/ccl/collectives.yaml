dialect: ccl
sets:
  Floats: [floating, hifloat8, float8_e5m2, float8_e4m3fn, float8_e8m0fnu, float6_e3m2fn,
           float6_e2m3fn, float4_e2m1fn, float4_e1m2]
  Integral: [integer, bool, int4, int2, uint2, uint1, QuantifiedType]
ops:
  allreduce:
    doc: |
      Reduce the workers' tensors elementwise, in rank order, and give each the result.

      Narrow floats accumulate in float32 and are rounded once. NaN propagates in min and max.
    types: {T: [Floats, Integral, ComplexDataType]}
    inputs:
      x: T[*S]
    attrs:
      op_type:
        type: str
        default: sum
        choices: [sum, prod, min, max, avg]
        doc: avg divides the sum by the number of participants.
      in_group: &in_group
        type: bool
        default: true
        doc: Whether the participants are this worker's group, and not all workers.
    outputs:
      result: T[*S]
    require:
      - rule: >-
          op_type != 'avg' or x.dtype not in ['int8', 'int16', 'int32', 'int64', 'uint8', 'uint16',
          'uint32', 'uint64', 'bool', 'int4', 'int2', 'uint2', 'uint1', 'qint8', 'qint16', 'qint32',
          'quint8', 'quint16']
        message: avg needs a float or complex dtype
      - rule: op_type not in ['min', 'max'] or x.dtype not in ['complex32', 'complex64', 'complex128']
        message: complex numbers have no min or max
    effect: collective
    moves_data: true  # The communicator widens piece by piece, so narrow floats travel as they are.
    aliases: {tvm: relax.attrs.AllReduceAttrs}
    reference: opreg_ops.ccl.references.collectives:allreduce
    kernels: {torch: "opreg_ops.ccl.torch_kernels.collectives:allreduce"}

  allgather:
    doc: Join the workers' tensors along axis 0, in rank order, and give each the result.
    types: &any_dtype {T: storable}
    inputs:
      x: T[N, *S]
    attrs:
      num_workers: {type: int, min: 1, doc: "The number of participants: a group's, if in_group."}
      in_group: *in_group
    outputs:
      result: T[N * num_workers, *S]
    effect: collective
    moves_data: true
    aliases: {tvm: relax.attrs.AllGatherAttrs}
    reference: opreg_ops.ccl.references.collectives:allgather
    kernels: {torch: "opreg_ops.ccl.torch_kernels.collectives:allgather"}

  scatter_from_worker0:
    doc: Split worker 0's tensor into equal chunks, and give one to each worker, whatever its group.
    types: *any_dtype
    inputs:
      x: {type: "T[*S]", doc: Only worker 0's values matter.}
    attrs:
      num_workers: {type: int, min: 1, doc: The number of all workers.}
      axis: {type: int, default: 0}
    outputs:
      result: T[*replace(S, axis, length // num_workers)]
    let:
      length: S[wrap(axis, len(S))]
    require:
      - {rule: length % num_workers == 0, message: the axis does not divide into equal chunks}
    effect: collective
    moves_data: true
    aliases: {tvm: relax.attrs.ScatterCollectiveAttrs}
    reference: opreg_ops.ccl.references.collectives:scatter_from_worker0
    kernels: {torch: "opreg_ops.ccl.torch_kernels.collectives:scatter_from_worker0"}

  broadcast_from_worker0:
    doc: Give worker 0's tensor to every worker, whatever its group.
    types: *any_dtype
    inputs:
      x: {type: "T[*S]", doc: Only worker 0's values matter.}
    outputs:
      result: T[*S]
    effect: collective
    moves_data: true
    reference: opreg_ops.ccl.references.collectives:broadcast_from_worker0
    kernels: {torch: "opreg_ops.ccl.torch_kernels.collectives:broadcast_from_worker0"}
