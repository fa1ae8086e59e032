dialect: ge
sets:
  Float8: [hifloat8, float8_e5m2, float8_e4m3fn]
ops:
  ConcatV2:
    doc: Join tensors along an existing axis.
    types: {T: [BasicType, bool, string, Float8, float8_e8m0fnu]}
    inputs:
      x: {type: T, dynamic: true}
      concat_dim: {type: IndexNumberType, values: true, doc: "The axis, as one number."}
    attrs:
      N: {type: int, default: 1, doc: "The number of tensors, unless it is left at 1."}
    outputs:
      y: T[*insert(others, axis, sum(t.shape[axis] for t in x))]
    let:
      axis: concat_dim.value
      others: common(remove(t.shape, axis) for t in x)
    require:
      - {rule: len(x) >= 1, message: there are no inputs}
      - N == 1 or N == len(x)
    splits: others
    moves_data: true
    reference: opreg_ops.ge.references.shapes:concat_v2
    backward: opreg_ops.ge.backwards.shapes:concat_v2
    kernels: {torch: "opreg_ops.ge.torch_kernels.shapes:concat_v2"}

  TransData:
    doc: |
      Store a tensor in another format. Unless that is ND, the result is an opreg.Formatted.

      Not covered: sub-formats, groups, and formats beyond those of the ports.
    types: {T: [BasicType, float4_e1m2, float4_e2m1fn]}
    inputs:
      src:
        type: T[*S]
        formats: &layouts
          [ND, NCHW, NHWC, HWCN, NCDHW, NDHWC, NC1HWC0, NDC1HWC0, FRACTAL_Z, FRACTAL_NZ,
           FRACTAL_NZ_C0_2, FRACTAL_NZ_C0_4, FRACTAL_NZ_C0_8, FRACTAL_NZ_C0_16, FRACTAL_NZ_C0_32]
        doc: A plain array will do if src_format has no blocks.
    attrs:
      src_format: {type: str, choices: *layouts}
      dst_format: {type: str, choices: *layouts}
      src_subformat: {type: int, default: 0}
      dst_subformat: {type: int, default: 0}
      groups: {type: int, default: 1}
    outputs:
      dst: {type: "T[*logical]", formats: *layouts, format: dst_format}
    let:
      images: "['NCHW', 'NHWC', 'HWCN', 'NC1HWC0']"
      volumes: "['NCDHW', 'NDHWC', 'NDC1HWC0']"
      ends: "[src_format, dst_format]"
      logical: >-
        S if src.format != 'ND'
        else take(S, [0, 3, 1, 2]) if src_format == 'NHWC'
        else take(S, [3, 2, 0, 1]) if src_format == 'HWCN'
        else take(S, [0, 4, 1, 2, 3]) if src_format == 'NDHWC' else S
    require:
      - rule: src_subformat == 0 and dst_subformat == 0 and groups == 1
        message: sub-formats and groups are not covered
      - rule: src.format == src_format
          or src.format == 'ND' and src_format in ['NCHW', 'NHWC', 'HWCN', 'NCDHW', 'NDHWC']
        message: src is not in src_format; say so with opreg.Formatted(array, format, logical_shape)
      - rule: all(len(S) == 4 if f in images else len(S) == 5 if f in volumes
          else len(S) in [2, 4] if f == 'FRACTAL_Z' else f == 'ND' or len(S) >= 2 for f in ends)
        message: a format does not hold tensors of this rank
      - rule: not any(f in ['NHWC', 'HWCN', 'NDHWC'] for f in ends)
          or all(f in [*images, *volumes, 'FRACTAL_Z'] for f in ends)
        message: one format has no named axes, so their order would be a guess
    moves_data: true
    reference: opreg_ops.ge.references.shapes:trans_data
    backward: opreg_ops.ge.backwards.shapes:trans_data
    kernels: {torch: "opreg_ops.ge.torch_kernels.shapes:trans_data"}
