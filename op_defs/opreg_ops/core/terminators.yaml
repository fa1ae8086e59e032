dialect: core
ops:
  yield:
    doc: End a region, and hand values to the op that holds it.
    traits: [terminator, pure]
    inputs:
      values: {dynamic: true, holds: any}
