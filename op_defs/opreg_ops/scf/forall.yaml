dialect: scf
ops:
  forall:
    doc: |
      Run the region for each point of a grid of half-open ranges, in any order.

      The region takes an index for each range, then each output. A result starts as a copy of its
      output, and the ops in the terminator update it. In a static list, each None takes the next
      operand of the matching input.
    traits: pure
    types:
      T: {dtypes: storable, per_tensor: true}
    inputs:
      dynamicLowerBound: &indices {type: index, dynamic: true}
      dynamicUpperBound: *indices
      dynamicStep: *indices
      outputs: {type: T, dynamic: true}
    attrs:
      staticLowerBound: &bounds {type: "list[int | None]", storage: i64}
      staticUpperBound: *bounds
      staticStep: {type: "list[int | None]", min: 1, storage: i64}
      mapping: {type: verbatim, required: false, doc: "The processors of each range, for a compiler."}
    regions:
      region:
    outputs:
      result: {type: "T[*outputs[i].shape]", dynamic: true, count: len(outputs)}
    require:
      - rule: len(staticLowerBound) == len(staticUpperBound) == len(staticStep)
        message: each range has a lower bound, an upper bound and a step
    interfaces:
      EvaluateOpInterface:
        evaluator: opreg_ops.scf.references.forall:make_evaluator
        may_alias: opreg_ops.core.references.interfaces:return_false
    verify: opreg_ops.scf.references.forall:verify_forall

  forall.in_parallel:
    doc: End the region of a forall with the ops that update its results.
    traits: [terminator, no_terminator, pure]
    parent: forall
    regions:
      region:
    interfaces:
      InParallelOpInterface:
        get_parent_result: opreg_ops.scf.references.forall:get_parent_result
        get_yielding_ops: opreg_ops.scf.references.forall:get_yielding_ops
    verify: opreg_ops.scf.references.forall:verify_in_parallel
