dialect: ge
sets:
  Floats: [float16, bfloat16, float32]
  Float8: [hifloat8, float8_e5m2, float8_e4m3fn]
ops:
  MatMulV3:
    doc: |
      x1 @ x2 + bias.

      A rank-1 x1 is a row and a rank-1 x2 a column, and y omits that dim. If both have rank 1, y
      has shape [1, 1]. Not covered: offset_w and offset_x.
    types: &floats {T: Floats}
    inputs:
      x1: T[*A]
      x2: {type: "T[*B]", formats: &weights [ND, FRACTAL_NZ]}
      bias: {type: "Floats[*C, N]", optional: true, doc: "Its shape is [N] or [1, N]."}
      offset_w: &offset_w {type: [int8, int4], optional: true}
    attrs:
      transpose_x1: &transposed {type: bool, default: false, doc: Swap its last two dims first.}
      transpose_x2: *transposed
      offset_x: {type: int, default: 0}
      opImplMode:
        type: int
        default: 1
        choices: [0, 1, 2, 4, 8, 16, 32, 64]
        doc: Trades precision for speed on a device. The reference is precise in every mode.
    outputs:
      y: T[*([M, N] if len(A) == len(B) else [M] if len(B) == 1 else [N])]
    let:
      M: 1 if len(A) == 1 else A[-1] if transpose_x1 else A[0]
      N: 1 if len(B) == 1 else B[0] if transpose_x2 else B[-1]
      K: A[0] if transpose_x1 else A[-1]
    require:
      - {rule: 1 <= len(A) <= 2 and 1 <= len(B) <= 2, message: x1 and x2 must have rank 1 or 2}
      - rule: (len(A) == 2 or not transpose_x1) and (len(B) == 2 or not transpose_x2)
        message: an input of rank 1 cannot be transposed
      - {rule: "K == (B[-1] if transpose_x2 else B[0])", message: the inner dims differ}
      - {rule: "C == [] or C == [1]", message: "bias must have shape [N] or [1, N]"}
      - &wide_bias bias.dtype in [x1.dtype, 'float32']
      - &no_offsets
        rule: offset_w is None and offset_x == 0
        message: offset_w and offset_x are not covered
    splits: [M, N]
    sums: [K, bias]
    reference: opreg_ops.ge.references.matmul:mat_mul_v3
    backward: opreg_ops.ge.backwards.matmul:mat_mul_v3
    kernels: {torch: "opreg_ops.ge.torch_kernels.matmul:mat_mul_v3"}

  BatchMatMulV3:
    doc: |
      x1 @ x2 + bias, with the batch dims of all three broadcast.

      A rank-1 x1 is a row and a rank-1 x2 a column, whatever adj_x1 and adj_x2 are, and y omits
      that dim. If both have rank 1, y keeps both dims. Not covered: offset_w and offset_x.
    types: *floats
    inputs:
      x1: T[*A]
      x2: {type: "T[*B]", formats: *weights}
      bias:
        type: Floats[*C]
        optional: true
        doc: Its last two dims broadcast to [M, N]. A bias of shape [0] counts as absent.
      offset_w: *offset_w
    attrs:
      adj_x1: *transposed
      adj_x2: *transposed
      offset_x: {type: int, default: 0}
      enable_hf32:
        type: bool
        default: false
        doc: Lets a device multiply with less precision. The reference never does.
    outputs:
      y: T[*product]
    let:
      M: 1 if len(A) == 1 else A[-1] if adj_x1 else A[-2]
      N: 1 if len(B) == 1 else B[-2] if adj_x2 else B[-1]
      K: A[-2] if adj_x1 and len(A) > 1 else A[-1]
      batch: broadcast(A[:-2], B[:-2], [] if bias is None else C[:-2])
      product: >-
        [*batch, M] if len(A) > 1 and len(B) == 1
        else [*batch, N] if len(A) == 1 and len(B) > 1 else [*batch, M, N]
    require:
      - {rule: len(A) >= 1 and len(B) >= 1, message: x1 and x2 must have rank 1 or more}
      - {rule: "K == (B[-1] if adj_x2 or len(B) == 1 else B[-2])", message: the inner dims differ}
      - C == [0] or broadcast(C[-2:], [M, N]) == [M, N]
      - *wide_bias
      - *no_offsets
    splits: product
    sums: [K, bias]
    reference: opreg_ops.ge.references.matmul:batch_mat_mul_v3
    backward: opreg_ops.ge.backwards.matmul:batch_mat_mul_v3
    kernels: {torch: "opreg_ops.ge.torch_kernels.matmul:batch_mat_mul_v3"}

  QuantBatchMatmulV3:
    doc: |
      A product of quantised matrices: (x1 @ x2 + int32 bias) * scale * pertoken_scale + the rest.

      An int8 result takes offset, rounds to even and saturates. An int32 result is the product and
      its bias, and is not scaled. Not covered: group_size, scales for each block, and so the MX
      dtypes float8_e8m0fnu and float4_e2m1fn.
    types:
      Y: {dtypes: [Floats, int8, int32], attr: dtype}
    inputs:
      x1: (int8 | int4 | Float8 | float4_e2m1fn)[*P, A0, A1]
      x2: {type: "(int8 | int4 | Float8 | float4_e2m1fn)[*Q, B0, B1]", formats: *weights}
      scale:
        type: (float32 | bfloat16 | int64 | uint64 | float8_e8m0fnu)[*S]
        doc: |
          One, or one for each column. A 64-bit scale is packed: the top 19 bits of a float32 in its
          low half, and a 9-bit offset from bit 37.
      offset: {type: "float32[O]", optional: true, doc: "One, or one for each column."}
      bias: {type: "(Floats | int32)[*C]", optional: true, doc: It broadcasts to y.}
      pertoken_scale:
        type: (float32 | float8_e8m0fnu)[*R]
        optional: true
        doc: One, or one for each row.
    attrs:
      dtype: {type: int, doc: "GE's number for y: 0 float32, 1 float16, 2 int8, 3 int32, 27 bfloat16."}
      transpose_x1: *transposed
      transpose_x2: *transposed
      group_size: {type: int, default: 0}
    outputs:
      y: Y[*product]
    let:
      M: A1 if transpose_x1 else A0
      N: B0 if transpose_x2 else B1
      product: "[*broadcast(P, Q), M, N]"
      fp8: "['float8_e5m2', 'float8_e4m3fn']"
    require:
      - rule: not any(d in ['float8_e8m0fnu', 'float4_e2m1fn']
          for d in [x1.dtype, x2.dtype, scale.dtype, pertoken_scale.dtype])
        message: the MX dtypes float8_e8m0fnu and float4_e2m1fn are not covered
      - rule: group_size == 0 and len(S) == 1 and len(R) == 1
        message: group_size and scales for each block are not covered
      - x1.dtype == x2.dtype or x1.dtype in fp8 and x2.dtype in fp8
      - rule: (A0 if transpose_x1 else A1) == (B1 if transpose_x2 else B0)
        message: the inner dims differ
      - S[0] in [1, N] and O in [1, N] and R[0] in [1, M]
      - broadcast(C, product) == product
      - {rule: offset is None or dtype == 2, message: only an int8 result takes an offset}
      - rule: x1.dtype in ['int8', 'int4'] or dtype != 3 and bias.dtype != 'int32'
        message: only integer matrices have an int32 bias or result
      - rule: dtype != 3 or pertoken_scale is None and bias.dtype == 'int32'
        message: an int32 result takes no pertoken_scale, and only an int32 bias
    splits: product
    reference: opreg_ops.ge.references.matmul:quant_batch_matmul_v3
    backward: opreg_ops.ge.backwards.matmul:quant_batch_matmul_v3
    kernels: {torch: "opreg_ops.ge.torch_kernels.matmul:quant_batch_matmul_v3"}
