dialect: func
ops:
  func:
    doc: Define a function. `opreg.ir.function` makes one from a graph.
    traits: [symbol, isolated]
    attrs:
      sym_name: str
      function_type: function_type
      sym_visibility: {type: str, required: false, choices: [public, private, nested]}
      arg_attrs: {type: verbatim, required: false}
      res_attrs: {type: verbatim, required: false}
      no_inline: {type: bool, default: false, storage: unit}
    regions:
      body:
    interfaces:
      FunctionOpInterface: {get_body: "opreg_ops.func.references.functions:get_body"}
    verify: opreg_ops.func.references.functions:verify_function

  return:
    doc: End a function with its results.
    traits: [terminator, pure]
    parent: func
    inputs:
      values: {dynamic: true, holds: any}

  call:
    doc: Call a function of the module. Passes assume that it has effects.
    inputs:
      arguments: {dynamic: true, holds: any}
    attrs:
      callee: {type: symbol, refers: func.func}
      arg_attrs: {type: verbatim, required: false}
      res_attrs: {type: verbatim, required: false}
      no_inline: {type: bool, default: false, storage: unit}
    outputs:
      result: {dynamic: true, holds: any, declared: true}
    effect: stateful
    moves_data: true
    interfaces:
      EvaluateOpInterface: {evaluator: "opreg_ops.func.references.functions:make_call_evaluator"}
    verify: opreg_ops.func.references.functions:verify_call
    reference: opreg_ops.func.references.functions:call
