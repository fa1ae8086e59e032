"""The aspects of a contract that each GE format cannot express, for `opreg diff`."""

from opreg.define.source_formats import Source

_NEVER_EXPRESSED = frozenset({"shapes", "limits", "require", "effect", "unions", "float64"})
_NEVER_EXPRESSED |= {"absent_defaults", "values", "traits"}

REG_OP = Source(
    "REG_OP",
    _NEVER_EXPRESSED | {"optional_outputs", "combinations", "formats", "targets"},
    is_prototype=True,
)
OP_DEF = Source("OpDef", _NEVER_EXPRESSED | {"regions", "dtype_attrs"}, is_implementation=True)
BARE_CPU_OP_DEF = OP_DEF._replace(omitted_aspects=OP_DEF.omitted_aspects | {"attrs"})
"""A CPU kernel finds attrs by name, so its OpDef often lists none."""
MSOPGEN = Source("msopgen", _NEVER_EXPRESSED | {"regions", "targets"}, is_implementation=True)
