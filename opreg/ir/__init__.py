"""The IR: graphs and modules, their text form, the verifier, and passes."""

from typing import Any, Literal

from opreg.graph.values import Block
from opreg.ir import drawing, folding, passes, pickling
from opreg.ir.graph import Graph
from opreg.ir.interpreter import Context
from opreg.ir.module import Module, function, parse
from opreg.ir.rewriting import before, block, replace
from opreg.ir.text.attribute_parser import parse_attribute_text
from opreg.ir.text.attribute_printer import format_attribute
from opreg.ir.text.irdl import IRDL_MODE
from opreg.ir.verifier import verify_block
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name, truncate_repr

__all__ = [
    "Context",
    "Module",
    "before",
    "block",
    "draw",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "fold_constants",
    "function",
    "parse",
    "parse_attribute",
    "replace",
    "run",
    "simplify",
    "to_text",
    "verify",
]

pickling.register_reducers()


def _get_block(program: Module | Graph | Block) -> Block:
    if isinstance(program, Block):
        return program
    if not isinstance(program, Module | Graph):
        actual = f"{type(program).__name__} {truncate_repr(program)}"
        raise CallError(f"expected a module or a graph, got {actual}")
    return program.block


def get_verified_block(program: Module | Graph | Block) -> Block:
    """Return the block for a pass. Verify it first, as the pass could erase an invalid node."""
    body = _get_block(program)
    if not isinstance(program, Block):
        program.verify()
    return body


def verify(program: Module | Graph | Block, /) -> None:
    """Verify the structure and the types of a program.

    Args:
        program: A module or graph, or a block, whose outermost enclosing block is then verified.

    Raises:
        DefinitionError: The program is invalid. The error lists every violation.
    """
    verify_block(_get_block(program).root)


def to_text(value: object, /, *, irdl: bool = False) -> str:
    """Print in MLIR's generic form.

    Args:
        value: A module, a graph (printed as the function "main"), an attribute value or a type.
        irdl: Whether to spell ops, types and attributes as `opreg gen --to irdl` defines them.

    Returns:
        The text.

    Raises:
        CallError: Something has no text form, or two different ops have the same name.
        DefinitionError: An edit has made the module or graph invalid.
    """
    token = IRDL_MODE.set(irdl)
    try:
        if isinstance(value, Module | Graph):
            return str(value if isinstance(value, Module) else Module(value))
        return format_attribute(value)
    finally:
        IRDL_MODE.reset(token)


def parse_attribute(text: str) -> Any:
    """Parse one attribute or type.

    Args:
        text: The attribute or type in MLIR's syntax.

    Returns:
        Its Python value.

    Raises:
        DefinitionError: The text is malformed.
    """
    return parse_attribute_text(text, "<text>")


def run(module: Module, name: str, /, *arguments: object) -> Any:
    """Run a function of a module.

    Args:
        module: The module.
        name: The function's name.
        *arguments: One array or number for each input.

    Returns:
        The only result, a tuple of several, or None.

    Raises:
        CallError: The module has no such function, or the arguments do not match its type.
    """
    if not isinstance(module, Module) or not isinstance(name, str):
        raise CallError(
            f"run takes a module and a function's name, got {truncate_repr((module, name))}"
        )
    return module[name](*arguments)


def draw(program: Module | Graph, /, format: Literal["mermaid", "dot"] = "mermaid") -> str:
    """Draw a program as a diagram.

    Args:
        program: A module or graph.
        format: "mermaid", or "dot" for Graphviz.

    Returns:
        The source text of the diagram.

    Raises:
        CallError: `format` is unknown.
    """
    renderers = {"mermaid": drawing.render_mermaid, "dot": drawing.render_dot}
    if format not in renderers:
        raise CallError(format_unknown_name("format", format, renderers))
    return renderers[format](_get_block(program))


def fold_constants(program: Module | Graph | Block, /) -> int:
    """Replace each node whose results are known by constants.

    Args:
        program: The module, graph or block to change in place.

    Returns:
        The number of nodes erased.

    Raises:
        DefinitionError: The program is invalid, or an op's fold returns a wrong type.
    """
    return folding.fold_constants(get_verified_block(program))


def eliminate_common_subexpressions(program: Module | Graph | Block, /) -> int:
    """Merge each node into an earlier one that computes the same results.

    Args:
        program: The module, graph or block to change in place.

    Returns:
        The number of nodes erased.

    Raises:
        DefinitionError: The program is invalid.
    """
    return passes.eliminate_common_subexpressions(get_verified_block(program))


def eliminate_dead_code(program: Module | Graph | Block, /) -> int:
    """Erase each node that has no effect and whose results are unused.

    Args:
        program: The module, graph or block to change in place.

    Returns:
        The number of nodes erased.

    Raises:
        DefinitionError: The program is invalid.
    """
    return passes.eliminate_dead_code(get_verified_block(program))


def simplify(program: Module | Graph | Block, /) -> int:
    """Fold constants, then eliminate common subexpressions, then eliminate dead code.

    Args:
        program: The module, graph or block to change in place.

    Returns:
        The number of nodes erased.

    Raises:
        DefinitionError: The program is invalid, or an op's fold returns a wrong type.
    """
    body = get_verified_block(program)
    pipeline = (fold_constants, eliminate_common_subexpressions, eliminate_dead_code)
    return sum(run_pass(body) for run_pass in pipeline)
