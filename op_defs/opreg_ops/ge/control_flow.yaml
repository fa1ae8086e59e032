dialect: ge
ops:
  If:
    doc: |
      Run one of two subgraphs on the inputs.

      A cond of rank 0 is true unless it is zero or an empty string. As in GE, any other cond is
      true unless it has no elements, whatever those are.
    traits: pure
    inputs:
      cond: {type: storable, holds: any}
      input: &values {dynamic: true, holds: any}
    regions:
      then_branch: &branch {arguments: input, results: output}
      else_branch: *branch
    outputs:
      output: *values
    moves_data: true
    reference: opreg_ops.ge.references.control_flow:if_
    kernels: {torch: "opreg_ops.ge.references.control_flow:if_"}

  Case:
    doc: Run the subgraph at branch_index on the inputs. An index out of range is an error.
    traits: pure
    inputs:
      branch_index: {type: "int32[]", holds: any}
      input: *values
    regions:
      branches: {dynamic: true, arguments: input, results: output}
    outputs:
      output: *values
    require: [len(branches) >= 1]
    moves_data: true
    reference: opreg_ops.ge.references.control_flow:case
    kernels: {torch: "opreg_ops.ge.references.control_flow:case"}

  While:
    doc: |
      While cond is true of the inputs, replace them with the results of body.

      Their shapes may change, but not their dtypes. The one result of cond is tested as in If.
    traits: pure
    inputs:
      input: *values
    attrs:
      parallel_iterations: {type: int, default: 10, doc: A hint for the device.}
    regions:
      cond: {arguments: input}
      body: {arguments: input, results: output, loop: true}
    outputs:
      output: *values
    moves_data: true
    verify: opreg_ops.ge.references.control_flow:verify_while
    reference: opreg_ops.ge.references.control_flow:while_
    kernels: {torch: "opreg_ops.ge.references.control_flow:while_"}
