dialect: func
doc: MLIR's functions.
depends: [core]
properties: true
