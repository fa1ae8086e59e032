dialect: builtin
doc: MLIR's container of symbols.
properties: true
ops: {}  # Each op family has a file of its own.
