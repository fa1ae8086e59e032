"""Maps between ops and their names in IR text.

A name normally resolves as in `opreg.get`, to an installed op before a user-defined one. So a
module that uses a user-defined op with an installed op's name lists that name in its
`opreg.user_ops` attribute.
"""

import re
from collections.abc import Mapping

from opreg.graph.builtin_ops import MLIR_DIALECTS
from opreg.ir.text.cursor import STRING, Cursor
from opreg.runtime import registry
from opreg.runtime.registry import AnyOperator
from opreg.support.errors import CallError, DefinitionError

USER_OPS_ATTRIBUTE = "opreg.user_ops"

_STRING_OR_USER_OPS = re.compile(rf'(?:"?opreg\.user_ops"?\s*=\s*(\[))|{STRING}')


class OpNamer:
    """Names the ops of one module for the printer."""

    def __init__(self) -> None:
        self._operators: dict[str, AnyOperator] = {}

    def assign_name(self, operator: AnyOperator) -> str:
        """Return the op's name. Raise CallError if another op of the module has that name."""
        name = operator.spec.qualified_name
        if (other := self._operators.setdefault(name, operator)) is not operator:
            raise CallError(
                f"IR text cannot distinguish the two ops named {name}, defined at "
                f"{other.spec.location} and at {operator.spec.location}; rename one"
            )
        return name

    def get_shadowing_names(self) -> list[str]:
        """Return the names of the user-defined ops that an installed op also has."""
        return sorted(
            name
            for name, operator in self._operators.items()
            if registry.find_installed_operator(name) not in (None, operator)
        )


class PickleOpNamer(OpNamer):
    """Gives each user-defined op a unique name, which `user_operators` maps back to the op."""

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[AnyOperator, str] = {}

    def assign_name(self, operator: AnyOperator) -> str:
        name = operator.spec.qualified_name
        if registry.is_installed(operator):
            return name
        return self._names.setdefault(operator, f"{name}#{len(self._names)}")

    @property
    def user_operators(self) -> dict[str, AnyOperator]:
        return {name: operator for operator, name in self._names.items()}


def resolve_user_ops(
    cursor: Cursor, operators: Mapping[str, AnyOperator]
) -> dict[str, AnyOperator]:
    """Return `operators` and the ops in `opreg.user_ops`, which follows their uses in the text."""
    resolved = dict(operators)

    def parse_op_name() -> None:
        start, name = cursor.skip_whitespace(), cursor.parse_string()
        operator = operators.get(name) or registry.find_user_operator(name)
        if operator is None:
            cursor.raise_error(
                f"{name!r} is a user-defined op here, not the installed op of that name; "
                "load its definition first",
                start,
            )
        resolved[name] = operator

    if USER_OPS_ATTRIBUTE in cursor.text:
        for match in _STRING_OR_USER_OPS.finditer(cursor.text):
            if match[1]:
                cursor.parse_at(match.end(), lambda: cursor.parse_list(parse_op_name, "]"))
    return resolved


def resolve_op_name(cursor: Cursor, name: str, position: int) -> AnyOperator:
    """Look up `name` in the registry, and report a failure at `position`."""
    try:
        return registry.get(name).operator
    except DefinitionError as error:
        if (dialect := name.partition(".")[0]) in MLIR_DIALECTS:
            message = f"opreg lacks the op {name!r}; `opreg list {dialect}` shows those it has"
        else:
            advice = "" if "did you mean" in str(error) else "; load its definition first"
            message = str(error).partition("; expected")[0] + advice
        cursor.raise_error(message, position)
