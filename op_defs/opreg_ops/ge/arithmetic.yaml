dialect: ge
sets:
  Float8: [hifloat8, float8_e5m2, float8_e4m3fn]
  Arithmetic: [floating, SignedDataType, uint8, bool, ComplexDataType]
ops:
  Add:
    doc: x1 + x2, broadcast. The dtypes are equal, or are float32 and a 16-bit float.
    types:
      T1: [Arithmetic, string]
      T2: [Arithmetic, string]
      T: promote(T1, T2)
    inputs:
      x1: T1[*A]
      x2: T2[*B]
    outputs:
      y: T[*broadcast(A, B)]
    require:
      - rule: x1.dtype == x2.dtype
          or x1.dtype == 'float32' and x2.dtype in ['float16', 'bfloat16']
          or x2.dtype == 'float32' and x1.dtype in ['float16', 'bfloat16']
        message: only float32 and a 16-bit float can be mixed
    splits: [A, B]
    reference: opreg_ops.ge.references.arithmetic:add
    backward: opreg_ops.ge.backwards.arithmetic:add
    kernels: {torch: "opreg_ops.ge.torch_kernels.arithmetic:add"}

  Mul:
    doc: x1 * x2, broadcast, in the dtype to which the two promote.
    types:
      T1: [Arithmetic, uint16]
      T2: [Arithmetic, uint16]
      T3: promote(T1, T2)
    inputs:
      x1: T1[*A]
      x2: T2[*B]
    outputs:
      y: T3[*broadcast(A, B)]
    splits: [A, B]
    reference: opreg_ops.ge.references.arithmetic:mul
    backward: opreg_ops.ge.backwards.arithmetic:mul
    kernels: {torch: "opreg_ops.ge.torch_kernels.arithmetic:mul"}

  Cast:
    doc: |
      Convert to another dtype, as opreg.cast does.

      Not covered: a float outside the range of an integer type, which some chips saturate.
    types:
      U:
        dtypes: [BasicType, bool, Float8, float4_e1m2, float4_e2m1fn, int4]
        attr: dst_type
    inputs:
      x:
        type: [BasicType, bool, Float8, float4_e1m2, float4_e2m1fn, uint1]
        shape: "[*S]"
        formats: [ND, NC1HWC0]
    attrs:
      dst_type: {type: int, doc: "GE's number of the dtype: 0 float32, 1 float16, 27 bfloat16..."}
    outputs:
      y: {type: "U[*S]", formats: [ND, NC1HWC0]}
    splits: S
    moves_data: true
    reference: opreg_ops.ge.references.arithmetic:cast
    backward: opreg_ops.ge.backwards.arithmetic:cast
    kernels: {torch: "opreg_ops.ge.torch_kernels.arithmetic:cast"}

  ReduceSum:
    doc: Sum over some axes. Integers wrap. A scalar is its own sum, over axis 0 or -1.
    types: {T: NumberType}
    inputs:
      x: T[*S]
      axes: {type: IndexNumberType, values: true, doc: A tensor of any rank is flattened.}
    attrs:
      keep_dims: {type: bool, default: false, doc: Leave each summed dim with size 1.}
      noop_with_empty_axes:
        type: bool
        default: true
        doc: With no axes, sum over none. Otherwise sum over all.
    outputs:
      y: T[*reduce(S, summed, keep_dims)]
    let:
      summed: >-
        [] if len(S) == 0
        else axes.values if noop_with_empty_axes or len(axes.values) > 0 else range(len(S))
      others: remove(S, summed)
      terms: take(S, summed)
    require:
      - rule: len(S) > 0 or all(a in [0, -1] for a in axes.values)
        message: the axis of a scalar must be 0 or -1
    splits: others
    sums: terms
    reference: opreg_ops.ge.references.arithmetic:reduce_sum
    backward: opreg_ops.ge.backwards.arithmetic:reduce_sum
    kernels: {torch: "opreg_ops.ge.torch_kernels.arithmetic:reduce_sum"}
