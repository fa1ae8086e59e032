"""Converts an op's operands and results to ports, which share dtypes and shapes by its traits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opreg.model.dtypes import ALL_DTYPES, make_dtype_set
from opreg.model.limits import MAX_RANK
from opreg.support.messages import join_words, truncate_repr
from opreg_codegen.mlir.reader.constraints import ConstraintEvaluator
from opreg_codegen.mlir.reader.records import Record
from opreg_codegen.mlir.reader.unsupported import UnsupportedFeatures


@dataclass
class DraftPort:
    """A port whose dtype and shape the op's traits may still constrain."""

    name: str
    is_input: bool
    keys: dict[str, object]
    """The keys of its definition, except for `type` and `shape`."""
    dtypes: tuple[str, ...] = ALL_DTYPES
    ranks: tuple[int, ...] = tuple(range(MAX_RANK + 1))
    type_name: str | None = None
    """`index`, a declared type or a type variable, in place of the dtypes."""
    shape: str | None = None

    @property
    def has_shape(self) -> bool:
        return self.keys.get("holds") in ("tensor", "any")

    def to_data(self) -> dict[str, object]:
        """Return the port as the data of a definition."""
        shape = {"shape": self.shape} if self.shape else {}
        return {"type": self.type_name or list(self.dtypes), **shape, **self.keys}


def read_port(
    name: str,
    is_input: bool,
    constraint: Record,
    constraints: ConstraintEvaluator,
    get_declared_type: Callable[[str], str | None],
    unsupported: UnsupportedFeatures,
) -> DraftPort:
    """Read one port. `get_declared_type` maps the C++ class of a dialect's type to its name."""
    port = DraftPort(name, is_input, {})
    if constraint.is_a("Variadic", "Optional"):
        port.keys["dynamic" if constraint.is_a("Variadic") else "optional"] = True
    if constraint.is_a("VariadicOfVariadic"):
        unsupported.add_feature(f"the inner lists of {name}")
    allowed = constraints.get_allowed_types(constraint)
    is_exact = allowed.is_exact
    if allowed.declared_types and (allowed.tensor_dtypes or allowed.scalar_dtypes):
        port.keys["holds"] = "any"
        is_exact &= allowed.scalar_dtypes == ALL_DTYPES
    elif allowed.tensor_dtypes or allowed.scalar_dtypes:
        port.dtypes = make_dtype_set(allowed.tensor_dtypes + allowed.scalar_dtypes)
        port.ranks = allowed.ranks
        if allowed.is_index and not allowed.tensor_dtypes:
            port.type_name = "index"
        elif allowed.tensor_dtypes:
            port.keys["holds"] = "any" if allowed.scalar_dtypes else "tensor"
        else:
            port.keys["holds"] = "any" if allowed.has_index else "scalar"
            is_exact &= not allowed.has_index
    elif len(allowed.declared_types) == 1 and (
        type_name := get_declared_type(allowed.declared_types[0])
    ):
        port.type_name = type_name
    else:
        port.keys["holds"], is_exact = "any", False
    if not is_exact:
        summary = (constraint["baseType"] or constraint).get_text("summary") or constraint.name
        unsupported.add_feature(f"that {name} is {truncate_repr(summary)}")
    return port


def assign_type_variables(
    ports: list[DraftPort], groups: Iterable[set[str]], unsupported: UnsupportedFeatures
) -> dict[str, list[str]]:
    """Assign a type variable to the ports of each group, and return the variables."""
    variables: dict[str, list[str]] = {}
    for group in groups:
        members = [port for port in ports if port.name in group and "holds" in port.keys]
        shared = set(ALL_DTYPES).intersection(*(port.dtypes for port in members))
        if len(members) < 2:
            continue
        if not shared:
            unsupported.add_feature(
                f"that {join_words((port.name for port in members), 'and')} share a type"
            )
            continue
        name = f"T{len(variables) or ''}"
        variables[name] = list(make_dtype_set(shared))
        for port in members:
            port.type_name = name
    return variables


def assign_shape_rules(
    ports: list[DraftPort], groups: Iterable[set[str]], unsupported: UnsupportedFeatures
) -> None:
    """Assign shape rules to the ports. An output gets a fixed rank or an input's shape."""
    shaped = [port for port in ports if port.has_shape]
    shared = [[port for port in shaped if port.name in group] for group in groups]
    shared = [members for members in shared if len(members) > 1]
    shared_names = {port.name for members in shared for port in members}
    unshared = [[port] for port in shaped if port.name not in shared_names]
    for group_index, members in enumerate(shared + unshared):
        ranks = sorted(set.intersection(*(set(port.ranks) for port in members)))
        if any(port.keys["holds"] == "any" for port in members):
            ranks = list(range(MAX_RANK + 1))  # A rule treats a scalar as rank 0.
        is_unranked = len(ranks) > MAX_RANK
        if not any(port.is_input for port in members) or not ranks:
            for port in members if len(ranks) == 1 else ():
                port.shape = f"[{', '.join('_' * ranks[0])}]"
            if len(members) > 1 or not (is_unranked or len(ranks) == 1):
                unsupported.add_names("the shape(s) of", *(port.name for port in members))
            continue
        symbol = f"S{group_index or ''}" if len(members) > 1 else ""
        dims = [f"{symbol}_{axis}" if symbol else "_" for axis in range(ranks[0])]
        dims += [f"*{symbol or '_'}"] * (len(ranks) > 1)
        if len(ranks) > 1 and len(ranks) != MAX_RANK + 1 - ranks[0]:
            unsupported.add_names("the maximum rank of", *(port.name for port in members))
        for port in members if symbol or not is_unranked else ():
            port.shape = f"[{', '.join(dims)}]"
