dialect: tensor
doc: |
  MLIR's ops that make, slice and read tensors.

  In a static list, each None takes the next operand of the matching input.
depends: [core, arith]
properties: true
