dialect: builtin
ops:
  module:
    doc: Holds functions and other symbols.
    traits: [symbol_table, isolated, no_terminator]
    attrs:
      sym_name: {type: str, required: false}
      sym_visibility: {type: str, required: false, choices: [public, private, nested]}
    regions:
      body:
    verify: opreg_ops.builtin.references.modules:verify_module
