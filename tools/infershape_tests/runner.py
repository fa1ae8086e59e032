"""Runs one file of GoogleTest cases, whose calls of InferShape go to opreg's evaluator."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from infershape_tests import doubles
from infershape_tests.doubles import ContextFaker, FakeTensor, GraphOperator, TensorDesc
from opreg import OpSpec
from opreg_codegen.cpp.declarations import SymbolTable
from opreg_codegen.cpp.errors import CppError, CppExecutionError
from opreg_codegen.cpp.evaluator import Evaluator
from opreg_codegen.cpp.lexer import DEFAULT_LEXER, Token, join_tokens
from opreg_codegen.cpp.parser import parse_expression
from opreg_codegen.cpp.strings import StringStream
from opreg_codegen.cpp.symbolic import Symbolic
from opreg_codegen.cpp.translation_unit import (
    IncludeOptions,
    parse_macros,
    preprocess_with_includes,
)
from opreg_codegen.cpp.values import (
    NativeCall,
    NativeFunction,
    NativeObject,
    Reference,
    apply_operator,
    get_pointee,
    is_true,
)
from opreg_codegen.ge.infershape.context import GRAPH_FAILED, GRAPH_SUCCESS, InferShapeContext
from opreg_codegen.ge.infershape.discovery import SourceFiles
from opreg_codegen.ge.infershape.library import (
    TOOLKIT_HEADERS,
    TOOLKIT_MACROS,
    format_object,
    make_environment,
)
from opreg_codegen.ge.infershape.program import get_location, load_program
from opreg_codegen.ge.infershape.tensors import Shape

type Verdict = Literal["agrees", "disagrees", "unsupported", "not run", "out of scope"]

_TEST_PREFIX = "gtest_"
_MACROS = TOOLKIT_MACROS | parse_macros(
    f"""
    #define TEST_F(fixture, name) void fixture::{_TEST_PREFIX}##name()
    #define TEST_P(fixture, name) TEST_F(fixture, name)
    #define TEST(suite, name) void {_TEST_PREFIX}##suite##_##name()
    #define SCOPED_TRACE(...)
    #define printf(...) 0
    #define TENSOR_INPUT_WITH_SHAPE(node, port, shape, dtype, format, ...) \\
        node.UpdateInputDesc(#port, create_desc(shape, dtype, format, shape, format))
    #define TENSOR_INPUT_WITH_SHAPE_AND_CONST_VALUE(node, port, shape, dtype, format, ...) \\
        TENSOR_INPUT_WITH_SHAPE(node, port, shape, dtype, format)
    #define TENSOR_OUTPUT_WITH_SHAPE(node, port, shape, dtype, format, ...) \\
        node.UpdateOutputDesc(#port, create_desc(shape, dtype, format, shape, format))
    """
)
_MODELED_HEADERS = TOOLKIT_HEADERS | {
    "any_value.h",
    "ut_op_common.h",
    "ut_op_util.h",
    "kernel_run_context_facker.h",
    "infer_shape_context_faker.h",
    "infer_datatype_context_faker.h",
}
_COMPARISONS = {"EQ": "==", "STREQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_DESC_FACTORIES = {
    **dict.fromkeys(
        ["create_desc_with_original_shape", "create_desc_shape_and_origin_shape_range"],
        doubles.create_desc,
    ),
    **dict.fromkeys(
        ["create_desc", "create_desc_with_ori", "create_desc_shape_range"],
        doubles.create_desc_ignoring_origin,
    ),
}


class Call(NamedTuple):
    """A call of InferShape that a test made."""

    op_name: str
    context: InferShapeContext
    is_successful: bool


class Result(NamedTuple):
    """The outcome of one test. "not run" means that the test's own code is not supported."""

    file: Path
    name: str
    verdict: Verdict
    detail: str
    op_names: frozenset[str]
    """The ops whose InferShape or InferDataType it called."""
    shape_calls: list[Call]


class _TestEnded(Exception):
    def __init__(self, verdict: Verdict, detail: str) -> None:
        self.verdict, self.detail = verdict, detail


class _Registry(NativeObject):
    def __init__(self, get_implementation: Callable[[str], object]) -> None:
        self.GetOpImpl = get_implementation

    def copy(self) -> NativeObject:
        return self

    def GetSpaceRegistry(self) -> NativeObject:
        return self


def _rewrite_tokens(tokens: list[Token]) -> list[Token]:
    """Drop GoogleTest's base classes, and keep `op::Name` apart from a fixture called `Name`."""
    result: list[Token] = []
    is_in_base_clause = False
    for index, token in enumerate(tokens):
        following = join_tokens(tokens[index : index + 5]) if token.text == ":" else ""
        if following.startswith((":publictesting::", ":public::testing::")):
            is_in_base_clause = True
        elif token.text == "{":
            is_in_base_clause = False
        if is_in_base_clause:
            continue
        if len(result) > 1 and result[-1].text == "::" and result[-2].text == "op":
            result[-2:] = [token._replace(text=f"op::{token.text}")]
        elif token.text == "Tensor" and join_tokens(result[-4:]) == "sizeof(gert::":
            result[-2:] = [token._replace(text="int")]
        elif token.text == "platform_info_map_":
            result += DEFAULT_LEXER.tokenize_code("GetPlatforms()", token.line)
        else:
            result.append(token)
    return result


class TestFileRunner:
    """Runs test files one after another. As in one test program, the chip carries over.

    Args:
        find_sources: Returns the files that register the functions of an op.
        prototypes: The REG_OP of each op.
        uses_input_counts: See `ContextFaker`.
    """

    def __init__(
        self,
        find_sources: Callable[[str], SourceFiles],
        prototypes: Mapping[str, OpSpec],
        uses_input_counts: bool,
    ) -> None:
        self._find_sources = find_sources
        self._platform = doubles.PlatformManager()
        self._parameter: object = None
        self._shape_calls: list[Call] = []
        self._op_names: set[str] = set()
        self._check_count = 0
        make_faker = partial(ContextFaker, self._platform.get_chip, uses_input_counts)
        self._environment = make_environment(
            constants={"EOK": 0},
            classes={
                **{
                    f"op::{name}": partial(GraphOperator, spec, self._infer_operator)
                    for name, spec in prototypes.items()
                },
                **dict.fromkeys(
                    ["InferShapeContextFaker", "OpInferShapeContextBuilder"],
                    partial(make_faker, False),
                ),
                **dict.fromkeys(
                    ["InferDataTypeContextFaker", "OpInferDataTypeContextBuilder"],
                    partial(make_faker, True),
                ),
                **dict.fromkeys(["unique_ptr", "KernelRunContextHolder"], lambda value=None: value),
                "StorageShape": FakeTensor,
                "Tensor": doubles.make_tensor,
                **dict.fromkeys(
                    ["InferShapeRangeContextFaker", "OpInferShapeRangeContextBuilder", "Range"],
                    _skip_range_test,
                ),
                "TensorDesc": TensorDesc,
                "TensorDescription": doubles.make_tensor_description,
                "OpAttr": lambda *pair: list(pair) if len(pair) == 2 else pair[0],
                "InfershapeContextPara": doubles.InfershapeContextPara,
                "Runtime2TestParam": lambda *fields: {
                    "attrs": fields[0] if fields else [],
                    "input_const": [],
                    "irnum": [],
                },
                "PlatformInfo": doubles.Record,
            },
            functions=self._make_functions(),
        )

    def _make_functions(self) -> dict[str, Any]:
        checks = [
            f"{kind}_{name}"
            for kind in ("EXPECT", "ASSERT")
            for name in (*_COMPARISONS, "TRUE", "FALSE")
        ]
        return {
            **dict.fromkeys(checks, NativeFunction(self._check_expectation)),
            **_DESC_FACTORIES,
            **dict.fromkeys(["memcpy", "memcpy_s"], doubles.copy_memory),
            **dict.fromkeys(["Shape2String", "ToString"], format_object),
            **dict.fromkeys(["setenv", "unsetenv"], lambda *_: 0),
            "make_unique": doubles.make_tensor,
            "CreateShape": Shape,
            "CreateStorageShape": lambda origin, storage=None: FakeTensor(
                origin, storage or origin
            ),
            "CreateFollowing": doubles.create_following_tensor,
            "CreateFrom": NativeFunction(doubles.create_any_value),
            "ToVector": lambda shape: shape.dims,
            "GetInstance": lambda: _Registry(self._get_implementation),
            "Instance": lambda: self._platform,
            "GetParam": lambda: self._parameter,
            "Values": lambda *values: list(values),
            "ValuesIn": lambda values: values,
            "ExecuteTestCase": NativeFunction(self._execute_case),
            "InferShapeTest": partial(self._test_operator, "infer_shape"),
            "InferDataTypeTest": partial(self._test_operator, "infer_dtype"),
        }

    def run_file(self, file: Path) -> Iterator[Result]:
        try:
            tokens = preprocess_with_includes(
                str(file), {"_WIN32": None}, IncludeOptions([], _MACROS, _MODELED_HEADERS)
            ).tokens
            evaluator = Evaluator(_rewrite_tokens(tokens), self._environment)
        except CppError as error:
            yield Result(file, "", "not run", f"line {error.line}: {error}", frozenset(), [])
            return
        table = evaluator.file_table
        for name, [symbol, *_] in table.symbols.items():
            namespace = table.namespaces[id(symbol)]
            if name.startswith(_TEST_PREFIX):
                yield self._run_test(evaluator, file, name, f"{name}();", namespace)
            elif isinstance(symbol, SymbolTable):
                hooks = [hook for hook in ("SetUpTestCase", "SetUp") if hook in symbol.symbols]
                for test in [test for test in symbol.symbols if test.startswith(_TEST_PREFIX)]:
                    calls = "".join(f"fixture.{method}();" for method in (*hooks, test))
                    for self._parameter in _list_parameters(evaluator, name):
                        yield self._run_test(
                            evaluator, file, test, f"{name} fixture; {calls}", namespace
                        )

    def _run_test(
        self, evaluator: Evaluator, file: Path, name: str, body: str, namespace: tuple[str, ...]
    ) -> Result:
        self._shape_calls, self._op_names, self._check_count = [], set(), 0
        verdict: Verdict = "agrees"
        detail = ""
        try:
            evaluator.run_function(
                parse_expression(DEFAULT_LEXER.tokenize_code(f"[] {{ {body} }}")), namespace, []
            )
            if not (self._op_names and self._check_count):
                verdict, detail = "out of scope", "it checks no call"
        except _TestEnded as end:
            verdict, detail = end.verdict, end.detail
        except CppError as error:
            verdict, detail = "not run", f"{get_location(error.line, str(file))}: {error}"
        name = name.removeprefix(_TEST_PREFIX)
        return Result(file, name, verdict, detail, frozenset(self._op_names), self._shape_calls)

    def _check_expectation(self, call: NativeCall) -> StringStream:
        kind, arguments = call.name.partition("_")[2], call.arguments
        if kind in ("TRUE", "FALSE"):
            holds = is_true(arguments[0]) == (kind == "TRUE")
        else:
            holds = bool(apply_operator(_COMPARISONS[kind], *arguments))
        self._check_count += bool(self._op_names)
        if not holds:
            texts = [
                str(a) if isinstance(a, int | Symbolic) else format_object(a) for a in arguments
            ]
            errors = [error.text for c in self._shape_calls[-1:] for error in c.context.errors[:1]]
            detail = f"line {call.line}: {call.name}({', '.join(texts)}) {''.join(errors)}"
            raise _TestEnded("disagrees" if self._op_names else "not run", detail)
        return StringStream()

    def _get_implementation(self, op_name: str) -> object:
        sources = self._find_sources(op_name)
        return {
            "infer_shape": sources.shape_file
            and partial(self._call_function, op_name, "infer_shape"),
            "infer_datatype": sources.dtype_file
            and partial(self._call_function, op_name, "infer_dtype"),
            "infer_shape_range": _skip_range_test,
        }

    def _call_function(self, op_name: str, kind: str, pointer: object) -> int:
        if pointer is None:
            raise _TestEnded("out of scope", "it passes no context")
        sources, context = self._find_sources(op_name), get_pointee(pointer)
        if (path := sources.shape_file if kind == "infer_shape" else sources.dtype_file) is None:
            raise _TestEnded("out of scope", f"the tree registers no {kind} for {op_name}")
        self._op_names.add(op_name)
        try:
            program = load_program(path)
            registration = program.read_registration(op_name)
            if (function := getattr(registration, kind)) is None:
                raise _TestEnded("out of scope", f"{op_name} has no function for {kind}")
            is_successful = program.run_function(function, context) is None
        except CppError as error:
            verdict: Verdict = (
                "disagrees" if isinstance(error, CppExecutionError) else "unsupported"
            )
            raise _TestEnded(verdict, f"{get_location(error.line, path)}: {error}") from None
        if kind == "infer_shape":
            self._shape_calls.append(Call(op_name, context, is_successful))
        return GRAPH_SUCCESS if is_successful else GRAPH_FAILED

    def _execute_case(self, call: NativeCall) -> None:
        parameters, expected_status, expected_shapes, *_ = (
            *call.arguments,
            *[GRAPH_FAILED, []][len(call.arguments) - 1 :],
        )
        context = parameters.node.create_context(self._platform.get_chip)
        status = self._call_function(context.op_type, "infer_shape", context)
        pairs: list[list[object]] = [[status, expected_status]]
        if expected_status != GRAPH_FAILED:
            pairs += [
                [get_pointee(context.GetOutputShape(i)), Shape(dims)]
                for i, dims in enumerate(expected_shapes)
            ]
        for pair in pairs:
            self._check_expectation(
                call._replace(name="EXPECT_EQ", references=[Reference(pair, 0), Reference(pair, 1)])
            )

    def _infer_operator(self, operator: GraphOperator) -> int:
        parameters = {"attrs": list(operator.attrs)}
        if self._find_sources(operator.spec.name).dtype_file:
            self._test_operator("infer_dtype", operator, parameters)
        return self._test_operator("infer_shape", operator, parameters)

    def _test_operator(self, kind: str, operator: GraphOperator, parameters: Any = None) -> int:
        attr_names = (
            parameters["attrs"] if isinstance(parameters, dict) else parameters and parameters[0]
        )
        context = operator.to_node(attr_names).create_context(self._platform.get_chip)
        status = self._call_function(operator.spec.name, kind, context)
        for index, desc in enumerate(operator.outputs.values()):
            if kind == "infer_shape":
                desc.SetShape(get_pointee(context.GetOutputShape(index)))
            else:
                desc.dtype = context.GetOutputDataType(index)
        return status


def _skip_range_test(*_: object) -> None:
    raise _TestEnded("out of scope", "it tests InferShapeRange")


def _list_parameters(evaluator: Evaluator, fixture: str) -> list[object]:
    """Return the values that a fixture is instantiated with, or [None] if there are none."""
    parameters: list[object] = []
    for call in evaluator.file_table.macro_calls:
        if call.name.startswith("INSTANTIATE_TEST") and join_tokens(call.arguments[1]) == fixture:
            try:
                values: Any = evaluator.evaluate_expression(
                    parse_expression(call.arguments[2]), call.namespace
                )
            except (CppError, _TestEnded):
                continue
            parameters += values
    return parameters or [None]
