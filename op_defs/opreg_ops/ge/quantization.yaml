dialect: ge
sets:
  Floats: [float16, bfloat16, float32]
  Float8: [hifloat8, float8_e5m2, float8_e4m3fn]
ops:
  AddRmsNormQuant:
    doc: |
      AddRmsNorm plus beta, quantised once or twice: y = round(norm / scales + zero_points).

      Integers round to even and saturate. Not covered: an axis other than -1.
    types:
      T: Floats
      S: Floats
      Q: {dtypes: [int8, Float8], attr: dst_type}
    inputs:
      x1: T[*B, *D]
      x2: T[*B, *D]
      gamma: T[*D]
      scales1: {type: "S[*Q1]", doc: It broadcasts to gamma.}
      scales2: {type: "S[*Q2]", optional: true}
      zero_points1: {type: "(Floats | int32)[*Q1]", optional: true}
      zero_points2: {type: "(Floats | int32)[*Q2]", optional: true}
      beta: {type: "T[*D]", optional: true}
    attrs:
      axis: {type: int, default: -1}
      epsilon: {type: float, default: 1e-6, min: 0, doc: Added to the mean square.}
      div_mode: {type: bool, default: true, doc: "Divide by the scales, or else multiply."}
      dst_type: &dst_type
        type: int
        default: 2
        doc: "GE's number of the dtype: 2 int8, 29 int4, 34 hifloat8, 35 float8_e5m2, 36 float8_e4m3fn."
    outputs:
      y1: Q[*B, *D]
      y2:
        type: Q[*([1] if scales2 is None else [*B, *D])]
        doc: Without scales2, a single zero.
      x: {type: "T[*B, *D]", doc: x1 + x2}
    require:
      - len(D) >= 1
      - {rule: axis == -1, message: an axis other than -1 is not covered}
      - broadcast(Q1, D) == D and broadcast(Q2, D) == D
      - zero_points2 is None or scales2 is not None
    splits: B
    reference: opreg_ops.ge.references.quantization:add_rms_norm_quant
    backward: opreg_ops.ge.backwards.quantization:add_rms_norm_quant
    kernels: {torch: "opreg_ops.ge.torch_kernels.quantization:add_rms_norm_quant"}

  DynamicQuant:
    doc: |
      Quantise each row by its own scale, such that its largest magnitude is the dtype's largest.

      A row of zeros has scale 0 and stays zero.
    types:
      T: [float16, bfloat16]
      Q: &quantized {dtypes: [int8, int4, Float8], attr: dst_type}
    inputs:
      x: T[*B, H]
      smooth_scales:
        type: T[*E, H]
        optional: true
        doc: Multiplies x first. With group_index it has one row for each group.
      group_index:
        type: int32[G]
        optional: true
        valid: {min: 0, max: prod(B), last: prod(B), sorted: true}
        doc: The row at which each group ends.
    attrs:
      dst_type: *dst_type
    outputs:
      y: Q[*B, H]
      scale: float32[*B]
    require:
      - len(B) >= 1
      - G >= 1
      - E == ([] if group_index is None else [G])
      - group_index is None or smooth_scales is not None
      - {rule: dst_type != 29 or H % 2 == 0, message: int4 needs rows of even length}
    splits: B
    reference: opreg_ops.ge.references.quantization:dynamic_quant
    backward: opreg_ops.ge.backwards.quantization:dynamic_quant
    kernels: {torch: "opreg_ops.ge.torch_kernels.quantization:dynamic_quant"}

  AscendQuant:
    doc: |
      y = round(x * scale + offset). Integers saturate.

      Not covered: round_mode Hybrid, and any mode but Round for a float dtype.
    types: {Q: *quantized}
    inputs:
      x: {type: "(float16 | float32)[*B, W]", formats: &blocked [ND, NC1HWC0, NDC1HWC0, FRACTAL_NZ]}
    attrs:
      scale: float
      offset: float
      sqrt_mode: {type: bool, default: false, doc: Multiply by scale twice.}
      round_mode: {type: str, default: Round, choices: [Round, Floor, Ceil, Trunc, Hybrid]}
      dst_type: *dst_type
    outputs:
      y: {type: "Q[*B, W]", formats: *blocked}
    require:
      - rule: round_mode == 'Round' or round_mode != 'Hybrid' and dst_type in [2, 29]
        message: this round_mode is not covered for this dtype
      - rule: dst_type != 29 or x.format != 'ND' or W % 2 == 0
        message: int4 needs rows of even length
    splits: [B, W]
    reference: opreg_ops.ge.references.quantization:ascend_quant
    backward: opreg_ops.ge.backwards.quantization:ascend_quant
    kernels: {torch: "opreg_ops.ge.torch_kernels.quantization:ascend_quant"}
