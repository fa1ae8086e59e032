"""The compiled shape rules of an op."""

from functools import cached_property

from opreg.infer.rules.program import build_program
from opreg.infer.rules.python_emitter import CompiledRule, PythonEmitter
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec
from opreg.support.errors import DefinitionError, Problem


class ShapeRule:
    """The rules of one op on one target. For the functions' arguments see Note [rule arguments].

    Attributes:
        program: The rules as an AST.
        run: Returns the shape of each output, or raises one of RULE_FAILURES.
    """

    def __init__(self, spec: OpSpec, signature: Signature, target: str | None) -> None:
        self.program = program = build_program(spec, signature, target)
        if program.errors:
            problems = (Problem(spec.location, text, spec.name) for _, text in program.errors)
            raise DefinitionError(*problems)
        self._title = f"shape rule of {spec.qualified_name}"
        self.run = PythonEmitter().compile_shapes(program, self._title)

    @cached_property
    def compute_element_bounds(self) -> CompiledRule:
        """Returns, for each input, None or the `valid` bounds of each of its tensors."""
        return PythonEmitter().compile_element_bounds(self.program, f"bounds in the {self._title}")

    @cached_property
    def _run_with_diagnostics(self) -> CompiledRule:
        from opreg.infer.rules.diagnostics import DiagnosticEmitter  # Deferred for start-up time.

        return DiagnosticEmitter().compile_shapes(self.program, f"diagnostic {self._title}")

    def describe_violation(self, *arguments: object) -> str:
        """Say which rule `run(*arguments)` fails in, and with which values."""
        from opreg.infer.rules.diagnostics import RuleViolationError

        try:
            self._run_with_diagnostics(*arguments)
        except RuleViolationError as violation:
            return violation.format_message(self.program.dim_origins)
        raise AssertionError(f"the {self._title} accepts these arguments")
