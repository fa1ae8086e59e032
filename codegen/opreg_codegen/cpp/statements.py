"""The third layer of the evaluator: statements."""

from typing import NamedTuple

from opreg.support.messages import truncate_repr
from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.declarations import index_declarations
from opreg_codegen.cpp.errors import (
    EVALUATION_ERRORS,
    ExecutionError,
    SymbolicValueError,
    locate_error,
)
from opreg_codegen.cpp.nodes import Statement, Variable
from opreg_codegen.cpp.objects import CALL_STEPS, ObjectFactory
from opreg_codegen.cpp.scopes import Scope
from opreg_codegen.cpp.symbolic import Symbolic
from opreg_codegen.cpp.values import Reference, apply_operator, check_not_moved_from, is_true


class PendingJump(NamedTuple):
    """A `return`, `break` or `continue` that is propagating to its target."""

    keyword: str
    value: Reference | None = None
    line: int = 0


class StatementExecutor(ObjectFactory):
    def _execute(self, node: Statement, scope: Scope) -> PendingJump | None:
        self._step_count += 1
        try:
            match node:
                case nodes.ExpressionStatement():
                    for expression in node.expressions:
                        self._evaluate(expression, scope)
                case nodes.Declaration():
                    for variable in node.variables:
                        self._declare_local(variable, scope)
                case nodes.Block():
                    return self._execute_block(node.statements, scope)
                case nodes.If():
                    is_taken = is_true(self._evaluate(node.condition, scope))
                    branch = node.then_branch if is_taken else node.else_branch
                    return None if branch is None else self._execute(branch, scope)
                case nodes.Jump():
                    value = (
                        None if node.value is None else self._resolve_reference(node.value, scope)
                    )
                    return PendingJump(node.keyword, value, node.line)
                case nodes.Loop():
                    return self._execute_loop(node, scope.make_child())
                case nodes.RangeFor():
                    return self._execute_range_for(node, scope)
                case nodes.Switch():
                    return self._execute_switch(node, scope)
                case nodes.Throw():
                    raise ExecutionError("the code throws an exception")
                case nodes.TypeDeclaration():
                    self._declare_local_types(node, scope)
        except EVALUATION_ERRORS as error:
            raise locate_error(error, node.line) from None
        return None

    def _execute_block(self, statements: list[Statement], parent: Scope) -> PendingJump | None:
        scope = parent.make_child()
        for statement in statements:
            if jump := self._execute(statement, scope):
                return jump
        return None

    def _declare_local_types(self, node: nodes.TypeDeclaration, scope: Scope) -> None:
        if (table := self._local_tables.get(id(node))) is None:
            table = self._local_tables[id(node)] = index_declarations(node.tokens)
        table_scope = Scope({}, scope, table, scope.namespace)
        for name in table.symbols:
            scope.references[name] = self._bind_symbol(name, table_scope, (), ())

    def _declare_local(self, variable: Variable, scope: Scope) -> None:
        if reference := self._static_variables.get(id(variable)):
            scope.references[variable.name] = reference
            return
        self._declare_variable(variable, scope)
        if variable.type.is_static and not variable.type.is_const:
            self._static_variables[id(variable)] = scope.references[variable.name]

    def _execute_loop(self, node: nodes.Loop, scope: Scope) -> PendingJump | None:
        if node.initializer is not None:
            self._execute(node.initializer, scope)
        skips_test = node.is_do_while
        while (
            skips_test or node.condition is None or is_true(self._evaluate(node.condition, scope))
        ):
            skips_test = False
            self._count_steps(CALL_STEPS)
            if (jump := self._execute(node.body, scope)) and jump.keyword != "continue":
                return jump if jump.keyword == "return" else None
            if node.step is not None:
                self._execute(node.step, scope)
        return None

    def _execute_range_for(self, node: nodes.RangeFor, parent: Scope) -> PendingJump | None:
        container = self._resolve_reference(node.container, parent)
        check_not_moved_from(original := container.load())
        if isinstance(original, Symbolic):
            raise SymbolicValueError("the string is not known")
        if not isinstance(items := list(original) if isinstance(original, str) else original, list):
            raise ValueError(f"a range-based for needs a container, got {truncate_repr(items)}")
        for index in range(len(items)):
            self._count_steps(CALL_STEPS)
            scope = parent.make_child()
            self._declare_variable(node.variable, scope, Reference(items, index))
            jump = self._execute(node.body, scope)
            if isinstance(original, str):  # The body may have assigned to the character.
                container.store("".join(items))
            if jump and jump.keyword != "continue":
                return jump if jump.keyword == "return" else None
        return None

    def _execute_switch(self, node: nodes.Switch, scope: Scope) -> PendingJump | None:
        subject, start = self._evaluate(node.subject, scope), len(node.statements)
        for index, label in enumerate(node.statements):
            if not isinstance(label, nodes.CaseLabel):
                continue
            if label.value is None:
                start = index
            elif apply_operator("==", subject, self._evaluate(label.value, scope)):
                start = index
                break
        jump = self._execute_block(node.statements[start:], scope)
        return None if jump and jump.keyword == "break" else jump
