dialect: acme
doc: One of each thing that a dialect can have.
depends: [arith]
enums:
  Mode:
    doc: "How to round.\n\nA doc may end in \\"
    cases: {nearest: 0, floor: {value: 1, doc: Down.}, odd: {value: -3, spelling: 'a "b" $x'}}
  Options: {flags: true, cases: {none: 0, fast: 1, small: 2, all: 3}}
attributes:
  Window:
    parameters:
      sizes: list[int]
      scale: {type: float, default: 1.5}
      name: {type: str, default: x}
      mode: {type: Mode, default: floor}
      limit: {type: int, required: false, min: 0}
  Axes: {parameters: {axes: "list[list[int]]"}, format: "`[` $axes `]`"}
  Pair: {parameters: {window: Window, element: dtype, is_on: bool}}
types:
  Token:
  TileType: {parameters: {rows: int, mode: Mode}, mnemonic: tile}
interfaces:
  Costly:
    methods:
      cost: {arguments: {default: "list[int]", given: "tensor | None", rest: any}, returns: float}
      getX: {returns: "list[value | type]"}
ops:
  tile:
    outputs: {tile: TileType}
  Norm:
    doc: "Normalise.\n\nLines may end in \\\nor in \\"
    types: {T: [float16, float32, hifloat8]}
    inputs:
      x: T[*B, N]
      other: T[*B, N]
      gamma: {type: "T[N]", optional: true}
      rest: {type: T, dynamic: true}
      token: Token
      tag: {type: [float32, int64], holds: scalar}
      sizes: int32[2]
    attrs:
      epsilon: {type: float, default: 1e-6, min: 0}
      mode: {type: Mode, default: floor}
      stored: {type: Mode, storage: i64, default: nearest}
      options: {type: Options, default: all}
      fastmath: {type: arith.FastMathFlags, default: none}
      window: {type: Window, default: {sizes: [1, 2]}}
      tag: {type: str, default: 'a$0{1}"', choices: ['a$0{1}"', b]}
      ints: {type: "list[int]", default: [1, 2]}
      floats: {type: "list[float]", default: [1.0]}
      words: {type: "list[str]", default: [a]}
      table: {type: "list[list[int]]", default: []}
      axis: {type: "int | list[int]", default: 1}
      wide: {type: dtype, default: float32}
      count: {type: int, min: 1, max: 4, storage: i32}
      blob: {type: bytes, default: abc}
      flag: {type: bool, default: false, storage: unit}
    outputs:
      y: T[*B, N]
      x:
    interfaces: {Costly: {cost: "costs:cost", getX: "costs:get_x"}}
  Rows:
    inputs:
      a: [float16, int8]
      class: [float32, int4]
      type: {holds: scalar}
    outputs:
      y: [float16, float32]
    rows:
      - {a: float16, class: float32, y: float16}
      - {a: int8, class: int4, y: float32}
