dialect: shard
doc: |
  MLIR's ops on a grid of devices, each of which runs the same program; see docs/shard.md.

  A group is the devices that differ on grid_axes alone, and their positions are row-major over
  those axes in the order listed. In a static list, each None takes the next operand of the
  matching input.
depends: [core, arith]
properties: true
materializer: opreg:constant
enums:
  ReductionKind:
    doc: How the tensors of a group are reduced. generic stands for a function, given in Python.
    mnemonic: partial
    format: $value
    cases:
      {sum: 1, max: 2, min: 3, product: 4, average: 5, bitwise_and: 6, bitwise_or: 7, bitwise_xor: 8,
       generic: 100}
attributes:
  GridAxesArray:
    doc: For each dim of a tensor, the grid axes that shard it.
    mnemonic: axisarray
    format: "`[` $axes `]`"
    parameters:
      axes: {type: "list[list[int]]", storage: i16}
types:
  Sharding:
    doc: How a tensor is distributed over a grid. When a graph runs, it is an opreg.sharding.Sharding.
    mnemonic: sharding
