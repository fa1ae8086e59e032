dialect: arith
ops:
  constant:
    doc: A scalar or tensor that is known in advance. In a trace, `opreg.constant` makes one.
    traits: [constant, pure]
    attrs:
      value: {type: tensor, storage: result}
    outputs:
      result: {type: storable, holds: any, declared: true}
    moves_data: true
    reference: opreg_ops.arith.references.constants:constant
