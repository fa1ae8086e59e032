dialect: arith
sets:
  Integers: [int8, int16, int32, int64]
  Floats: [floating, float8_e5m2, float8_e4m3fn]
ops:
  index_cast:
    doc: Convert a scalar between index and an integer type.
    types: {T: Integers, U: Integers}
    inputs:
      in: {type: "T[]", holds: any}
    outputs:
      out: {type: "U[]", holds: any, declared: true}
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_index_cast
    reference: opreg_ops.arith.references.conversions:convert

  extsi:
    doc: Widen an integer, keeping its sign.
    traits: elementwise
    types: {T: [Integers, bool], U: Integers}
    inputs: &in {in: {type: "T[*S]", holds: any}}
    outputs: &out {out: {type: "U[*S]", holds: any}}
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_widening
    reference: opreg_ops.arith.references.conversions:convert

  extui:
    doc: Widen an integer with zeros.
    traits: elementwise
    types: {T: [Integers, bool], U: Integers}
    inputs: *in
    outputs: *out
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_widening
    reference: opreg_ops.arith.references.conversions:convert_unsigned

  trunci:
    doc: Keep the low bits of an integer.
    traits: elementwise
    types: {T: Integers, U: [Integers, bool]}
    inputs: *in
    attrs:
      overflowFlags: {type: IntegerOverflowFlags, default: none}
    outputs: *out
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_narrowing
    reference: opreg_ops.arith.references.conversions:convert

  extf:
    doc: Widen a float.
    traits: elementwise
    types: {T: Floats, U: Floats}
    inputs: *in
    attrs: &optional_fastmath
      fastmath: {type: FastMathFlags, required: false}
    outputs: *out
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_widening
    reference: opreg_ops.arith.references.conversions:convert

  truncf:
    doc: Round a float to a narrower type.
    traits: elementwise
    types: {T: Floats, U: Floats}
    inputs: *in
    attrs: *optional_fastmath
    outputs: *out
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_narrowing
    reference: opreg_ops.arith.references.conversions:convert

  sitofp:
    doc: Round a signed integer to a float.
    traits: elementwise
    types: {T: [Integers, bool], U: Floats}
    inputs: *in
    outputs: *out
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_no_index
    reference: opreg_ops.arith.references.conversions:convert

  uitofp:
    doc: Round an unsigned integer to a float.
    traits: elementwise
    types: {T: [Integers, bool], U: Floats}
    inputs: *in
    outputs: *out
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_no_index
    reference: opreg_ops.arith.references.conversions:convert_unsigned

  fptosi:
    doc: Drop the fraction of a float. One out of the integer's range is an error.
    traits: elementwise
    types: {T: Floats, U: Integers}
    inputs: *in
    outputs: *out
    moves_data: true
    verify: opreg_ops.arith.references.conversions:verify_no_index
    reference: opreg_ops.arith.references.conversions:convert
