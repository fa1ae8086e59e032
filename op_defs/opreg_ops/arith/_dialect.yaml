dialect: arith
doc: |
  MLIR's constants and arithmetic, on scalars and elementwise on tensors of one shape.

  Integers wrap. The flags that let a compiler assume more of the operands change no result here.
depends: [core]
properties: true
materializer: opreg:constant
enums:
  IntegerOverflowFlags:
    doc: The overflows that a compiler may assume not to happen.
    mnemonic: overflow
    flags: true
    cases: {none: 0, nsw: 1, nuw: 2}
  FastMathFlags:
    doc: The unsafe floating-point optimizations that a compiler may apply.
    mnemonic: fastmath
    flags: true
    cases: {none: 0, reassoc: 1, nnan: 2, ninf: 4, nsz: 8, arcp: 16, contract: 32, afn: 64, fast: 127}
  CmpIPredicate:
    doc: A comparison of integers, as signed (s) or unsigned (u).
    cases: {eq: 0, ne: 1, slt: 2, sle: 3, sgt: 4, sge: 5, ult: 6, ule: 7, ugt: 8, uge: 9}
  CmpFPredicate:
    doc: A comparison of floats. With a NaN, an ordered one (o) is false and an unordered one (u) true.
    cases:
      {AlwaysFalse: {value: 0, spelling: "false"}, oeq: 1, ogt: 2, oge: 3, olt: 4, ole: 5, one: 6, ord: 7,
       ueq: 8, ugt: 9, uge: 10, ult: 11, ule: 12, une: 13, uno: 14, AlwaysTrue: {value: 15, spelling: "true"}}
