# Features of the rule language that the built-in ops do not use.
dialect: test
ops:
  Arithmetic:
    inputs:
      x: float32[A, B]
    attrs:
      k: {type: int, examples: [-7, -2, 0, 1, 3]}
      scale: {type: float, default: 0.3, max: 0.7, examples: [0.1, 0.3, 0.7]}
    outputs:
      rounded: float32[abs((A - 9) // k), abs((A - 9) % k), abs(ceil_div(B - 9, k)), abs(-7 // 2)]
      scaled: float32[floor(10 * scale), floor(A / 2), B ** 2, max(A, B, 3), min([A, B]), -(-A)]
  Slices:
    inputs:
      x: int8[*S]
    attrs:
      start: {type: int, examples: [-9, -2, 0, 1, 9]}
      step: {type: int, examples: [-2, -1, 1, 2]}
    outputs:
      y: int8[*S[start::step], *S[:start:step], *sorted(S), *[d for d in S if d != 1]]
      z: int8[*[abs(i) for i in range(start, 2, step)], 1 if any(d > 3 for d in S) else 2]
  ListAttrs:
    types: {U: {dtypes: [float16, int32], attr: to}}
    inputs:
      x: float32[N]
    attrs:
      to: {type: dtype, default: int32, choices: [float16, int32]}
      pads: {type: "list[list[int]]", examples: [[[1, 2], [3]], []]}
      flags: {type: "list[bool]", examples: [[true, false, true]]}
      weights: {type: "list[float]", examples: [[0.5, 2.1]]}
      label: {type: str, default: "a\"??/\\", examples: [名字, ""]}
    outputs:
      y: U[N + sum(sum(pad) for pad in pads), len([f for f in flags if f]), len(label)]
      z: float32[floor(abs(sum(weights))), 1 if to == 'int32' else 2]
  Pieces:
    types: {T: [float16, int8], L: {dtypes: [float32, int32], per_tensor: true}}
    inputs:
      lists: {type: "L[_]", dynamic: true}
      x: T[N]
    attrs:
      parts: {type: int, min: 1, max: 4}
    outputs:
      cut: {type: "T[N // parts + i]", dynamic: true, count: parts}
      lists:
      chosen: {type: "T[N]", dynamic: true}
      last: {type: "int32[len(lists)]", optional: true}
  Rows:
    inputs:
      x: (float16 | int8)[N]
      w: {type: [float16, int8], optional: true}
    outputs:
      y: (float16 | float32 | int32)[N]
    rows:
      - {x: float16, w: float16, y: float16}
      - {x: float16, w: int8, y: float32}
      - {x: int8, w: int8, y: int32}
  Upsample:
    inputs:
      x: {type: "float32[N, C, H, W]", formats: [NCHW, NHWC, HWCN, NC1HWC0]}
    outputs:
      y: {type: "float32[N, C, 2 * H, 2 * W]", formats: [NCHW, NHWC, HWCN, NC1HWC0]}
      channel_sums: float32[C]
  PoolVolume:
    inputs:
      x: {type: "float32[N, C, D, H, W]", formats: [NCDHW, NDHWC]}
    outputs:
      y: {type: "float32[N, C, 1, H, W]", formats: [NCDHW, NDHWC]}
  DropLastDim:
    inputs:
      x: float32[*B, N]
    outputs:
      y: float32[*B]
  Halve:
    inputs:
      x: float32[M, N]
    outputs:
      y: float32[M, N // 2, max(10 - N, 0)]
    require: [N % 2 == 0]
  Nonzero:
    inputs:
      x: int8[*S]
    outputs:
      size: int64[]
      indices: int64[_, len(S)]
  DtypeLists:
    types: {U: {dtypes: [float16, int8], rule: "xs[-1].dtype"}}
    inputs:
      xs: {type: "(float16 | int8)[_]", dynamic: true}
      w: (float16 | int8)[]
    outputs:
      y: U[sum(x.shape[0] for x in xs[1:] if x.dtype == 'int8')]
    require: ["xs[0].dtype == w.dtype"]
