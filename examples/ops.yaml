dialect: acme
ops:
  SwiGlu:
    doc: Gate the second half of the last dim by the swish of the first.
    types: {T: [float16, bfloat16, float32]}
    inputs:
      x: T[*B, N]
    attrs:
      beta: {type: float, default: 1.0}
    outputs:
      y: T[*B, N // 2]
    require: [N % 2 == 0]
    reference: acme_kernels:swi_glu

  # The header gives the ports, dtypes and attrs. This adds shapes, limits and a reference.
  RowScale:
    extends: row_scale_proto.h
    inputs:
      x: T[*B, N]
      scale: "[*B]"
      bias: T[N]
    attrs:
      limit: {min: 0}
    outputs:
      y: T[*B, N]
    reference: acme_kernels:row_scale
