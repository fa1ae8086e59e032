dialect: arith
sets:
  Integers: [int8, int16, int32, int64]
  Floats: [floating, float8_e5m2, float8_e4m3fn]
ops:
  cmpi:
    doc: Compare integers.
    traits: elementwise
    types: {T: [Integers, bool]}
    inputs: &pair
      lhs: &any {type: "T[*S]", holds: any}
      rhs: *any
    attrs:
      predicate: {type: CmpIPredicate, storage: i64}
    outputs: &truth {result: {type: "bool[*S]", holds: any}}
    reference: opreg_ops.arith.references.comparisons:compare_integers

  cmpf:
    doc: Compare floats.
    traits: elementwise
    types: {T: Floats}
    inputs: *pair
    attrs:
      predicate: {type: CmpFPredicate, storage: i64}
      fastmath: {type: FastMathFlags, default: none}
    outputs: *truth
    reference: opreg_ops.arith.references.comparisons:compare_floats

  select:
    doc: true_value where the condition holds, and false_value elsewhere.
    traits: elementwise
    types: {T: storable}
    inputs:
      condition: {type: "bool[*C]", holds: any}
      true_value: *any
      false_value: *any
    outputs: {result: *any}
    require: [len(C) == 0 or C == S]
    moves_data: true
    reference: opreg_ops.arith.references.comparisons:select
