dialect: ge
ops:
  DistributeBarrier:
    doc: |
      Wait until every active rank of a communication group has arrived.

      A rank that elastic_info has removed is not waited for, and does not wait.
    types:
      T: [integer, bool, float16, bfloat16, float32, hifloat8, float8_e5m2, float8_e4m3fn,
          float4_e2m1fn, float4_e1m2, int4]
    inputs:
      x_ref: {type: T, doc: Orders the barrier in a graph. Its data is not accessed.}
      time_out:
        type: int32[1]
        optional: true
        doc: The longest wait in microseconds. Unless it is positive, the job's timeout applies.
      elastic_info:
        type: int32[4 + 2 * world_size]
        optional: true
        doc: |
          Which ranks are active. Element 0 is 1 to turn it on, and element 1 the number of active
          ranks. From element 4 come each rank's new number (-1 if it is removed), then each new
          number's original rank, padded with -1.
    attrs:
      group: {type: str, doc: The name of the group.}
      world_size: {type: int, min: 1, doc: "The number of ranks in the group, removed ones included."}
    outputs:
      x_ref:
    require:
      - {rule: 1 <= len(group) <= 127, message: a group's name has 1 to 127 bytes}
    targets:
      ascend910_93: {require: [2 <= world_size <= 384]}
      ascend950: {require: [2 <= world_size <= 1024]}
    effect: collective
    moves_data: true
    reference: opreg_ops.ge.references.barrier:distribute_barrier
