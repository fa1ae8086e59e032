dialect: core
doc: The interfaces that every dialect can implement, and the op that ends a traced region.
interfaces:
  InParallelOpInterface:
    doc: The terminator of a parallel loop. Its one region holds the ops that combine the results.
    verify: opreg_ops._common.verification:verify_one_region
    methods:
      get_parent_result:
        doc: One result of the loop.
        arguments: {idx: int}
        returns: value
      get_yielding_ops:
        doc: The ops in its region.
        returns: list[node]

  ParallelCombiningOpInterface:
    doc: |
      An op by which one iteration of a parallel loop contributes to the loop's results.

      Its reference is given each result so far in place of a destination, and updates it.
    methods:
      get_updated_destinations:
        doc: The operands that are outputs of the loop.
        returns: list[use]
      get_iterating_parent:
        doc: The loop, if the op is in one.
        returns: node | None

  SliceOpInterface:
    doc: An op that reads only a part of its first operand.
    methods:
      get_slice:
        doc: A range of indices for each dim, given the operands' arrays. None if it reads no element.
        arguments: {operands: "list[tensor]"}

  FoldOpInterface:
    doc: An op whose results can sometimes be computed without running it.
    methods:
      fold:
        doc: |
          An array or a value for each result, or None. It may add nodes to make those values.

          `constants` has the array of each operand that is a constant, and None for the others.
        arguments: {constants: "list[tensor | None]"}
        returns: list[tensor | value] | None

  EvaluateOpInterface:
    doc: An op that a graph runs by a function made for the node, and not through a kernel.
    methods:
      evaluator:
        doc: |
          A function from the operands, and then `context.captured`, to the list of results.

          Nothing checks its operands or results for it. `context` is an `opreg.ir.Context`.
        arguments: {context: any}
      may_alias:
        doc: Whether a result may share memory with an operand.
        returns: bool
        default: opreg_ops.core.references.interfaces:return_true

  FunctionOpInterface:
    doc: A symbol that can be run.
    methods:
      get_body:
        doc: The block that takes its arguments, and whose terminator has its results.
        returns: block
