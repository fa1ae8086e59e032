dialect: ge
sets:
  Floats: [float16, bfloat16, float32]
ops:
  RmsNorm:
    doc: RMS-normalise x over gamma's dimensions.
    types: {T: Floats, G: Floats}
    inputs:
      x: T[*B, *D]
      gamma: G[*D]
    attrs:
      epsilon: &epsilon {type: float, default: 1e-6, min: 0, doc: Added to the mean square.}
    outputs:
      y: {type: "T[*B, *D]", doc: x * rstd * gamma}
      rstd: {type: "float32[*B, *ones(len(D))]", doc: 1 / sqrt(mean(x ** 2) + epsilon)}
    require:
      - len(D) >= 1
      - &wide_gamma gamma.dtype in [x.dtype, 'float32']
    splits: B
    reference: opreg_ops.ge.references.norms:rms_norm
    backward: opreg_ops.ge.backwards.norms:rms_norm
    kernels: {torch: "opreg_ops.ge.torch_kernels.norms:rms_norm"}

  LayerNorm:
    doc: Normalise x to mean 0 and variance 1 over its last dims, then scale and shift it.
    types: {T: Floats, G: Floats}
    inputs:
      x: T[*S]
      gamma: G[*P]
      beta: G[*P]
    attrs:
      begin_norm_axis: {type: int, default: 0, doc: The first dim that is normalised.}
      begin_params_axis: {type: int, default: 0, doc: The first dim that gamma and beta have.}
      epsilon: {type: float, default: 1e-7, min: 0, doc: Added to the variance.}
    outputs:
      y: T[*S]
      mean: G[*moments]
      variance: G[*moments]
    let:
      moments: replace(S, range(wrap(begin_norm_axis, len(S)), len(S)), 1)
      others: S[:wrap(begin_norm_axis, len(S))]
    require:
      - P == S[wrap(begin_params_axis, len(S)):]
      - *wide_gamma
    splits: others
    reference: opreg_ops.ge.references.norms:layer_norm
    backward: opreg_ops.ge.backwards.norms:layer_norm
    kernels: {torch: "opreg_ops.ge.torch_kernels.norms:layer_norm"}

  AddRmsNorm:
    doc: Add two tensors, then RMS-normalise the sum over gamma's dimensions.
    types: {T: Floats}
    inputs:
      x1: T[*B, *D]
      x2: T[*B, *D]
      gamma: {type: "T[*D]", doc: "The scale, whose shape says which dims are normalised."}
    attrs:
      epsilon: *epsilon
    outputs:
      y: {type: "T[*B, *D]", doc: x * rstd * gamma}
      rstd: {type: "float32[*B, *ones(len(D))]", doc: 1 / sqrt(mean(x ** 2) + epsilon)}
      x: {type: "T[*B, *D]", doc: x1 + x2}
    require: [len(D) >= 1]
    targets:
      ascend310p: {types: {T: [float16, float32]}}
      ascend910b:
      ascend910_93:
      ascend950:
    splits: B
    reference: opreg_ops.ge.references.norms:add_rms_norm
    backward: opreg_ops.ge.backwards.norms:add_rms_norm
    kernels: {torch: "opreg_ops.ge.torch_kernels.norms:add_rms_norm"}
