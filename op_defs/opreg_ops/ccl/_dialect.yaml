dialect: ccl
doc: TVM Relax's collectives. Every worker passes an x of the same type; see docs/ranks.md.
ops: {}  # Each op family has a file of its own.
