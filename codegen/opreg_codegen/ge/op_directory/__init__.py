"""One op for each op directory of a CANN tree.

`layout` knows where an op directory keeps its files, `merging` combines the header and the OpDef,
`completion` adds the InferShape, golden and case tables, `golden_index` finds goldens without
running them, and `golden` calls them.
"""
