dialect: arith
sets:
  Integers: [int8, int16, int32, int64]
ops:
  addi:
    doc: lhs + rhs.
    traits: [elementwise, commutative]
    types: {T: Integers}
    inputs: &pair
      lhs: &any {type: "T[*S]", holds: any}
      rhs: *any
    attrs: &overflow
      overflowFlags: {type: IntegerOverflowFlags, default: none}
    outputs: &result {result: *any}
    interfaces:
      FoldOpInterface: {fold: "opreg_ops.arith.references.integers:fold_zero_operand"}
    reference: opreg_ops.arith.references.integers:add

  subi:
    doc: lhs - rhs.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    attrs: *overflow
    outputs: *result
    interfaces:
      FoldOpInterface: {fold: "opreg_ops.arith.references.integers:fold_zero_operand"}
    reference: opreg_ops.arith.references.integers:subtract

  muli:
    doc: lhs * rhs.
    traits: [elementwise, commutative]
    types: {T: Integers}
    inputs: *pair
    attrs: *overflow
    outputs: *result
    interfaces:
      FoldOpInterface: {fold: "opreg_ops.arith.references.integers:fold_one_operand"}
    reference: opreg_ops.arith.references.integers:multiply

  divsi:
    doc: The quotient, rounded towards zero. Division by zero is an error.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    attrs: &exact
      isExact: {type: bool, default: false, storage: unit}
    outputs: *result
    reference: opreg_ops.arith.references.integers:divide_signed

  divui:
    doc: The quotient of the operands as unsigned.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    attrs: *exact
    outputs: *result
    reference: opreg_ops.arith.references.integers:divide_unsigned

  floordivsi:
    doc: The quotient, rounded down.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:floor_divide

  ceildivsi:
    doc: The quotient, rounded up.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:ceil_divide

  remsi:
    doc: The remainder, with the sign of lhs.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:remainder_signed

  remui:
    doc: The remainder of the operands as unsigned.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:remainder_unsigned

  minsi:
    doc: The smaller.
    traits: [elementwise, commutative]
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:minimum

  maxsi:
    doc: The larger.
    traits: [elementwise, commutative]
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:maximum

  minui:
    doc: The smaller, as unsigned.
    traits: [elementwise, commutative]
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:minimum_unsigned

  maxui:
    doc: The larger, as unsigned.
    traits: [elementwise, commutative]
    types: {T: Integers}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:maximum_unsigned

  shli:
    doc: lhs << rhs. A shift by the width or more is an error.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    attrs: *overflow
    outputs: *result
    reference: opreg_ops.arith.references.integers:shift_left

  shrsi:
    doc: lhs >> rhs, keeping the sign.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    attrs: *exact
    outputs: *result
    reference: opreg_ops.arith.references.integers:shift_right

  shrui:
    doc: lhs >> rhs, as unsigned.
    traits: elementwise
    types: {T: Integers}
    inputs: *pair
    attrs: *exact
    outputs: *result
    reference: opreg_ops.arith.references.integers:shift_right_unsigned

  andi:
    doc: lhs & rhs.
    traits: [elementwise, commutative]
    types: {T: [Integers, bool]}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:bitwise_and

  ori:
    doc: lhs | rhs.
    traits: [elementwise, commutative]
    types: {T: [Integers, bool]}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:bitwise_or

  xori:
    doc: lhs ^ rhs.
    traits: [elementwise, commutative]
    types: {T: [Integers, bool]}
    inputs: *pair
    outputs: *result
    reference: opreg_ops.arith.references.integers:bitwise_xor
