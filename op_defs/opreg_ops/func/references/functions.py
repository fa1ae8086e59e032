"""Functions and calls."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache

import opreg
from opreg.ir import Context
from opreg.ir.inputs import check_graph_inputs
from opreg.ir.interpreter import CompiledBlock
from opreg.ir.module import get_input_types
from opreg.model.limits import MAX_NESTING
from opreg_ops import func
from opreg_ops._common.verification import check_types, verify_one_region

_call_depth = ContextVar("opreg_call_depth", default=0)


def get_body(node: opreg.Node) -> opreg.Block:
    return node.regions[0]


def verify_function(node: func.Func) -> None:
    verify_one_region(node)
    body, function_type = get_body(node), node.function_type
    check_types("the arguments of its region", body.arguments, function_type.inputs)
    terminator = body.terminator
    try:
        if not isinstance(terminator, func.Return):
            raise ValueError("a function must end with func.return")
        check_types(f"the results of @{node.sym_name}", terminator.operands, function_type.results)
    except ValueError as error:
        raise ValueError(str(error), terminator) from None


def verify_call(node: func.Call) -> None:
    function_type = node.callee.function_type
    check_types(f"the arguments of {node.callee}", node.operands, function_type.inputs)
    check_types(f"the results of {node.callee}", node.results, function_type.results)


def _make_caller(callee: opreg.Symbol) -> Callable[..., list[opreg.Array]]:
    """Return a function that checks arguments against the input types of `callee`, and runs it."""
    input_types = get_input_types(callee)
    # A program checks only arguments of new types, which says nothing about their values.
    has_constant_inputs = any(input_type.values is not None for input_type in input_types)

    def check_arguments(arguments: Sequence[object]) -> Sequence[object]:
        try:
            return check_graph_inputs(input_types, arguments)
        except opreg.CallError as error:
            raise opreg.CallError(f"call of {callee}: {error}") from None

    @cache
    def compile_body(
        edit_count: int,
    ) -> CompiledBlock:  # Deferred, because a function may call itself.
        if edit_count and callee.body.node is not None:
            opreg.ir.verify(callee.body)
        return Context.from_block(callee.body).compile_block(callee.body)

    def run_callee(*arguments: object) -> list[opreg.Array]:
        if _call_depth.get() >= MAX_NESTING:
            raise opreg.CallError(f"calls of {callee} are nested more than {MAX_NESTING} deep")
        if has_constant_inputs:
            check_arguments(arguments)
        token = _call_depth.set(_call_depth.get() + 1)
        try:
            return compile_body(callee.body.edit_count).run(arguments, check_arguments)
        except RecursionError:
            raise opreg.CallError(
                f"calls of {callee} and their regions are nested too deep"
            ) from None
        finally:
            _call_depth.reset(token)

    return run_callee


def make_call_evaluator(node: func.Call, context: Context) -> Callable[..., list[opreg.Array]]:
    return _make_caller(node.callee)


def call(arguments: Sequence[object], *, callee: opreg.Symbol, **_: object) -> list[opreg.Array]:
    if len(arguments) != len(callee.body.arguments):
        raise opreg.CallError(f"{callee} is {callee.function_type}, got {len(arguments)} arguments")
    return _make_caller(callee)(*arguments)
