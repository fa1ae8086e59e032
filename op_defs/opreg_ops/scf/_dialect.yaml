dialect: scf
doc: MLIR's parallel loop. `opreg_ops.loops.forall` builds one from a Python function.
depends: [core, arith, tensor]
properties: true
