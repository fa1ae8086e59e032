"""Reads an op's traits: its structure, its effects, and which ports share a dtype or a shape."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opreg.model.spec import Trait
from opreg.support.messages import truncate_repr
from opreg_codegen.mlir.reader.records import Record
from opreg_codegen.mlir.reader.unsupported import UnsupportedFeatures

TRAITS: dict[str, Trait] = {
    "IsTerminator": "terminator",
    "NoTerminator": "no_terminator",
    "IsIsolatedFromAbove": "isolated",
    "SymbolOpInterface": "symbol",
    "SymbolTable": "symbol_table",
    "ConstantLike": "constant",
    "Elementwise": "elementwise",
    "IsCommutative": "commutative",
}
# These are true of every op in opreg, or follow from another trait.
_IMPLIED_TRAITS = {
    *("AlwaysSpeculatableImplTrait", "RecursivelySpeculatableImplTrait"),
    *("ConditionallySpeculatable", "SingleBlock", "Scalarizable", "Vectorizable", "Tensorizable"),
    *("AttrSizedOperandSegments", "AttrSizedResultSegments"),
}


class _Sharing(NamedTuple):
    """The properties that a trait requires to be equal among a group of ports."""

    dtype: bool
    shape: bool


_SAME_TYPE = _Sharing(dtype=True, shape=True)
_SAME_DTYPE = _Sharing(dtype=True, shape=False)
_SAME_SHAPE = _Sharing(dtype=False, shape=True)
_OPERAND_AND_RESULT_TRAITS = {
    "SameOperandsAndResultType": _SAME_TYPE,
    "SameOperandsAndResultElementType": _SAME_DTYPE,
    "SameOperandsAndResultShape": _SAME_SHAPE,
}
_OPERAND_TRAITS = {
    "SameTypeOperands": _SAME_TYPE,
    "SameOperandsElementType": _SAME_DTYPE,
    "SameOperandsShape": _SAME_SHAPE,
}
_SHARING_PREDICATES = {
    "AllTypesMatch": _SAME_TYPE,
    "AllElementTypesMatch": _SAME_DTYPE,
    "AllShapesMatch": _SAME_SHAPE,
    "Opreg_SameElementType": _SAME_DTYPE,
}
_SAME_ELEMENTS = re.compile(
    r"(cast<\w+Type>\(\$_self\)|\$_self\.cast<\w+Type>\(\))\.getElementType\(\)"
    r"|getElementTypeOrSelf\(\$_self\)"
)


class OpTraits:
    """The traits of the record `op`, whose ports are named `inputs` and `outputs`."""

    def __init__(
        self,
        op: Record,
        inputs: Sequence[str],
        outputs: Sequence[str],
        unsupported: UnsupportedFeatures,
    ) -> None:
        self.structural_traits: list[Trait] = []
        self.same_dtype: list[set[str]] = []
        self.same_shape: list[set[str]] = []
        self.parents: list[str] = []
        """The C++ classes of the allowed parents."""
        self.interfaces: list[Record] = []
        self.has_no_effect = self.has_only_inner_effects = self.has_effects = False
        self._inputs, self._ports, self._unsupported = inputs, [*inputs, *outputs], unsupported
        for trait in dict.fromkeys(_flatten_traits(op["traits"])):
            self._read_trait(trait)

    def _read_trait(self, trait: Record) -> None:
        name = (
            trait.get_text("cppInterfaceName") or trait.get_text("trait").rpartition("Trait::")[2]
        )
        if trait["effects"] is not None:
            self.has_effects |= bool(trait["effects"])
            self.has_no_effect |= not trait["effects"]
        elif name == "HasRecursiveMemoryEffects":
            self.has_only_inner_effects = True
        elif name in TRAITS:
            self.structural_traits.append(TRAITS[name])
        elif name in _OPERAND_AND_RESULT_TRAITS:
            self._merge_groups(self._ports, _OPERAND_AND_RESULT_TRAITS[name])
        elif name in _OPERAND_TRAITS:
            self._merge_groups(self._inputs, _OPERAND_TRAITS[name])
        elif match := re.match(r"HasParent<(.*)>", name):
            self.parents += map(str.strip, match[1].split(","))
        elif trait.is_a("PredTrait"):
            self._read_condition(trait)
        elif trait.is_a("OpInterface") and name not in _IMPLIED_TRAITS:
            self.interfaces.append(trait)
        elif name not in _IMPLIED_TRAITS:
            self._unsupported.add_names("the trait(s)", name.removesuffix("::Impl") or trait.name)

    def _read_condition(self, trait: Record) -> None:
        names = trait["values"]
        class_name = next(filter(trait.is_a, _SHARING_PREDICATES), "")
        sharing = _SHARING_PREDICATES.get(class_name)
        if trait.is_a("TypesMatchWith"):
            names = [trait["lhs"], trait["rhs"]]
            code = re.sub(r"(::)?(mlir|llvm)::|\s", "", trait["transformer"])
            if code == "$_self":
                sharing = _SAME_TYPE
            else:
                sharing = _SAME_DTYPE if _SAME_ELEMENTS.fullmatch(code) else None
        if sharing:
            self._merge_groups([name for name in names if name in self._ports], sharing)
        if not sharing or not set(names) <= set(self._ports):
            self._unsupported.add_names(
                "the condition(s)", truncate_repr(trait.get_text("summary"))
            )

    def _merge_groups(self, names: Sequence[str], sharing: _Sharing) -> None:
        """Merge `names` into the groups of ports that share a dtype, a shape, or both."""
        if sharing.dtype:
            _merge_into_groups(self.same_dtype, names)
        if sharing.shape:
            _merge_into_groups(self.same_shape, names)


def _merge_into_groups(groups: list[set[str]], names: Sequence[str]) -> None:
    """Replace the `groups` that overlap `names` with one union of them and `names`."""
    overlapping = [group for group in groups if group.intersection(names)]
    groups[:] = [group for group in groups if group not in overlapping]
    groups.append(set(names).union(*overlapping))


def _flatten_traits(traits: Sequence[Record]) -> Iterator[Record]:
    for trait in traits:
        yield from _flatten_traits(trait["traits"]) if trait.is_a("TraitList") else [trait]
