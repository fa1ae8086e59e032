dialect: arith
sets:
  Floats: [floating, float8_e5m2, float8_e4m3fn]
ops:
  addf:
    doc: lhs + rhs.
    traits: [elementwise, commutative]
    types: {T: Floats}
    inputs: &pair
      lhs: &any {type: "T[*S]", holds: any}
      rhs: *any
    attrs: &fastmath
      fastmath: {type: FastMathFlags, default: none}
    outputs: &result {result: *any}
    reference: opreg_ops.arith.references.floats:add

  subf:
    doc: lhs - rhs.
    traits: elementwise
    types: {T: Floats}
    inputs: *pair
    attrs: *fastmath
    outputs: *result
    reference: opreg_ops.arith.references.floats:subtract

  mulf:
    doc: lhs * rhs.
    traits: [elementwise, commutative]
    types: {T: Floats}
    inputs: *pair
    attrs: *fastmath
    outputs: *result
    reference: opreg_ops.arith.references.floats:multiply

  divf:
    doc: lhs / rhs.
    traits: elementwise
    types: {T: Floats}
    inputs: *pair
    attrs: *fastmath
    outputs: *result
    reference: opreg_ops.arith.references.floats:divide

  remf:
    doc: The remainder, with the sign of lhs.
    traits: elementwise
    types: {T: Floats}
    inputs: *pair
    attrs: *fastmath
    outputs: *result
    reference: opreg_ops.arith.references.floats:remainder_float

  minimumf:
    doc: The smaller, or NaN if either is. -0 is below 0.
    traits: [elementwise, commutative]
    types: {T: Floats}
    inputs: *pair
    attrs: *fastmath
    outputs: *result
    reference: opreg_ops.arith.references.floats:minimum_float

  maximumf:
    doc: The larger, or NaN if either is.
    traits: [elementwise, commutative]
    types: {T: Floats}
    inputs: *pair
    attrs: *fastmath
    outputs: *result
    reference: opreg_ops.arith.references.floats:maximum_float

  negf:
    doc: "-operand."
    traits: elementwise
    types: {T: Floats}
    inputs: {operand: *any}
    attrs: *fastmath
    outputs: *result
    reference: opreg_ops.arith.references.floats:negative
