dialect: relax
doc: TVM Relax's manipulation ops. docs/ops.md says where they differ from TVM's.
ops: {}  # Each op family has a file of its own.
