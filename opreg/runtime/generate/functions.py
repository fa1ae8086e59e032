"""Emits the source of the functions that call an op, trace it, and run it in a graph.

These functions hold no rule of their own. Each looks its arguments up in a cache and tests for the
common valid case, and passes every other case to `Operator`, `PlanCache` or `ResultChecker`. Their
locals and globals start with two underscores, which no parameter name does.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from opreg.graph.nodes import needs_finalization
from opreg.graph.values import Block, Value
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec, Port
from opreg.runtime.cache_keys import make_dynamic_input_key, make_exact_key
from opreg.runtime.dynamo import COMPILER_SCOPE, call_from_compiler, get_call_scope
from opreg.runtime.inputs import MISSING
from opreg.runtime.torch_state import read_available_values

# For each attr type whose values are their own keys: the name of its Python type.
_PYTHON_TYPES = {
    "int": "__int",
    "str": "__str",
    "dtype": "__str",
    "index_map": "__str",
    "bool": "__bool",
}


def _are_all_in_block(values: object, block: Block) -> bool:
    if not isinstance(values, list | tuple):
        return False
    return bool(values) and all(value.block is block for value in values)


def _store_results(slots: list[object], indices: Sequence[int], results: Sequence[object]) -> None:
    for index, result in zip(indices, results, strict=True):
        slots[index] = result


SHARED_GLOBALS: dict[str, object] = {
    **{f"__{type_.__name__}": type_ for type_ in (bool, float, int, str, tuple, type, map)},
    "__Exception": Exception,
    "__NOT_A_TENSOR": (AttributeError, TypeError),
    "__Value": Value,
    "__are_all_in_block": _are_all_in_block,
    "__COMPILER_SCOPE": COMPILER_SCOPE,
    "__MISSING": MISSING,
    "__call_from_compiler": call_from_compiler,
    "__get_call_scope": get_call_scope,
    "__id": id,
    "__len": len,
    "__make_dynamic_input_key": make_dynamic_input_key,
    "__make_exact_key": make_exact_key,
    "__ndarray": np.ndarray,
    "__new": object.__new__,
    "__new_tuple": tuple.__new__,
    "__read_values": read_available_values,
    "__store_results": _store_results,
}
"""The globals of the emitted functions that are the same for every op."""


def _join_items(sources: Iterable[str]) -> str:
    """Join with a comma after each item, so that one item also makes a tuple."""
    return "".join(f"{source}, " for source in sources)


def _indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _emit_function(header: str, *body: str) -> str:
    return "\n".join([f"def {header}:", *_indent_lines(body)]) + "\n"


class FunctionEmitter:
    """Emits one op's functions: see `emit_function`. `key` is its `Operator.key`."""

    def __init__(self, spec: OpSpec, signature: Signature, key: str) -> None:
        self._key = key
        self._spec = spec
        self._signature = signature
        self._ports = list(zip(signature.inputs, spec.inputs, strict=True))
        self._result_names = [f"__result_{index}" for index in range(len(spec.outputs))]
        self._inputs = f"({_join_items(signature.inputs)})"
        self._keywords = f"({_join_items(signature.keywords)})"
        self._arguments = _join_items([*signature.inputs, *signature.keywords])

    def emit_function(self, name: str) -> str:
        """Return the source of the function `name`."""
        emitters = {
            "call": self._emit_call,
            "call_with_arguments": self._emit_call_with_arguments,
            "plan": self._emit_plan,
            "step": self._emit_step,
            "trace": self._emit_trace,
            "build": self._emit_build,
        }
        return emitters[name]()

    def _emit_call(self) -> str:
        """Emit the op function. `Operator` sets its defaults."""
        inputs, keywords = map(_join_items, (self._signature.inputs, self._signature.keywords))
        prologue = (
            f"call({inputs}*__extra, {keywords}**__unknown)",
            "if __extra or __unknown:",
            "    raise __operator.make_unexpected_argument_error(__extra, __unknown)",
        )
        if "symbol" in self._spec.traits:
            return _emit_function(*prologue, f"return __operator.define_symbol({self._keywords})")
        slow_path = f"return __operator.call_slow_path({self._inputs}, {self._keywords})"
        attrs = _join_items(f"{name!r}: {name}" for name in self._signature.keywords)
        return _emit_function(
            *prologue,
            "__scope = __get_call_scope()",
            "if __scope.recording is not None:",
            "    if __scope is __COMPILER_SCOPE:",  # See Note [op functions under Dynamo].
            f"        return __call_from_compiler({self._key!r}, {self._inputs}, {{{attrs}}})",
            f"    return __functions['trace'](__scope, {self._arguments})",
            *self._emit_plan_lookup(slow_path),
            *self._emit_launch(),
            f"return {self._emit_return_value('__results')}",
        )

    def _emit_call_with_arguments(self) -> str:
        """Emit `Operator.call_with_arguments`."""
        arguments = [
            f"{name}=" * (name in self._signature.keywords)
            + f"__defaults[{index}] if {name} is __MISSING else {name}"
            for index, name in enumerate([*self._signature.inputs, *self._signature.keywords])
        ]
        header = f"call_with_arguments({self._arguments})"
        return _emit_function(header, f"return __call({_join_items(arguments)})")

    def _emit_plan(self) -> str:
        """Emit the function that returns the plan for a node's computed operands, or None."""
        header = f"plan(__scope, {self._arguments})"
        return _emit_function(header, *self._emit_plan_lookup("return None"), "return __plan")

    def _emit_step(self) -> str:
        """Emit the function that runs one node of a graph, from and to numbered slots."""
        sources = [f"__source_{index}" for index in range(len(self._ports))]
        targets = [f"__target_{index}" for index in range(len(self._result_names))]
        lines = [f"{_join_items([*sources, *targets])}__dead, = __slot_indices"]
        for (name, port), source in zip(self._ports, sources, strict=True):
            if port.kind == "dynamic":
                lines.append(f"{name} = [__slots[__slot] for __slot in {source}]")
            else:
                lines.append(f"{name} = __slots[{source}]")
        lines += self._emit_launch()
        results = ["__results"] * len(targets)
        if len(targets) > 1:
            results = self._result_names
            lines.append(f"{_join_items(results)}= __results")
        for port, target, result in zip(self._spec.outputs, targets, results, strict=True):
            if port.kind == "dynamic":
                lines.append(f"__store_results(__slots, {target}, {result})")
            else:
                lines.append(f"__slots[{target}] = {result}")
        lines += ["if __dead:", "    for __slot in __dead:", "        __slots[__slot] = None"]
        return _emit_function("step(__slots, __slot_indices, __plan)", *lines)

    def _emit_trace(self) -> str:
        """Emit the function that adds a node and returns its results, or else runs eagerly."""
        eager_call = [
            f"if __operator.can_run_eagerly({self._inputs}):",
            f"    return __operator.call_untraced({self._inputs}, {self._keywords})",
        ]
        results = "__node.result_groups" if len(self._result_names) > 1 else "__result_0"
        return _emit_function(
            f"trace(__scope, {self._arguments})",
            *self._emit_node_creation(eager_call),
            f"return {self._emit_return_value(results)}",
        )

    def _emit_build(self) -> str:
        """Emit the function that adds a node and returns it."""
        header = f"build(__scope, {self._arguments})"
        return _emit_function(header, *self._emit_node_creation([]), "return __node")

    def _emit_return_value(self, results: str) -> str:
        if len(self._result_names) > 1:
            return f"__new_tuple(__Outputs, {results})"
        return results if self._result_names else "None"

    def _emit_keyword_keys(self) -> list[str]:
        """Emit the key of each keyword; see Note [plan cache keys]."""
        keys = []
        for name, attr in self._signature.keywords.items():
            kind = attr.type.partition(" ")[0]
            if kind == "float":
                is_own_key = f"__type({name}) is __float and ({name} > 0.0 or {name} < 0.0)"
            elif kind in _PYTHON_TYPES:
                is_own_key = f"__type({name}) is {_PYTHON_TYPES[kind]} or {name} is None"
            else:
                is_own_key = f"{name} is None"
            keys.append(f"{name} if {is_own_key} else __make_exact_key({name})")
        return keys

    def _emit_plan_lookup(self, on_failure: str) -> list[str]:
        """Emit code that sets `__plan`, or runs `on_failure` if the inputs are not normalised."""
        array_types, shapes = [], []
        for name, port in self._ports:
            if port.kind == "dynamic":
                array_types += [f"__make_dynamic_input_key({name})", "None"]
                shapes.append(f"__tuple([__item.shape for __item in {name}])")
            else:
                guard = f"None if {name} is None else " if port.kind == "optional" else ""
                array_types += [f"__type({name})", f"{guard}{name}.dtype"]
                shapes.append(f"{guard}{name}.shape")
        values = [f"__read_values({name})" for name, port in self._ports if port.values]
        key = _join_items(["__scope", *self._emit_keyword_keys(), *array_types, *shapes, *values])
        return [
            "try:",
            f"    __key = ({key})",
            "    __plan = __find_plan(__key)",
            "except __NOT_A_TENSOR:",
            "    __key = __plan = None",
            "if __plan is None:",
            f"    __plan = __key and __add_plan(__key, {self._inputs}, {self._keywords})",
            "    if __plan is None:",
            f"        {on_failure}",
        ]

    def _emit_launch(self) -> list[str]:
        """Emit code that runs `__plan` and sets `__results`, a tuple for several outputs."""
        inputs = self._signature.inputs
        attrs = list(self._signature.keywords)[: self._signature.kernel_keyword_count]
        indices = range(len(self._result_names))
        expected = [*(f"__dtype_{i}" for i in indices), *(f"__shape_{i}" for i in indices)]
        arguments = _join_items([*inputs, *(f"{name}={name}" for name in attrs)])
        return [
            f"__kernel, __needs_hook, {_join_items([*attrs, *expected])}= __plan.launch_values",
            *self._emit_dynamic_input_tuples(),
            f"if __needs_hook is not None and __needs_hook({_join_items(inputs)}):",
            f"    __results = __plan.run_with_hook({self._inputs})",
            "else:",
            "    try:",
            f"        __results = __kernel({arguments})",
            "    except __Exception as __error:",
            "        __plan.binding.raise_kernel_error(__error)",
            *_indent_lines(self._emit_result_check()),
        ]

    def _emit_dynamic_input_tuples(self) -> list[str]:
        return [f"{name} = __tuple({name})" for name, port in self._ports if port.kind == "dynamic"]

    def _emit_result_check(self) -> list[str]:
        """Emit code that passes `__results` to `finish_call` unless every guard accepts it."""
        names = self._result_names
        finish = (
            "__results = __plan.binding.results.finish_call("
            f"__results, {self._inputs}, __plan.output_shapes)"
        )
        if not names or any(port.kind == "dynamic" for port in self._spec.outputs):
            return [finish]
        if len(names) == 1:
            return [f"if not ({self._emit_result_guard(0, '__results')}):", f"    {finish}"]
        guards = " and ".join(map(self._emit_result_guard, range(len(names)), names))
        return [
            f"if __type(__results) is not __tuple or __len(__results) != {len(names)}:",
            f"    {finish}",
            "else:",
            f"    {_join_items(names)}= __results",
            f"    if not ({guards}):",
            f"        {finish}",
        ]

    def _emit_result_guard(self, index: int, result: str) -> str:
        """Emit a test for a ref's own input, or else a new NumPy array of the inferred type."""
        if index in self._spec.refs:
            return f"{result} is {self._signature.inputs[self._spec.refs[index]]}"
        tests = [
            f"__type({result}) is __ndarray",
            f"{result}.dtype is __dtype_{index}",
            f"{result}.shape == __shape_{index}",
            f"{result}.base is None",
            *(f"{result} is not {earlier}" for earlier in self._result_names[:index]),
        ]
        for name, port in self._ports:
            if port.kind == "dynamic":
                tests.append(f"__id({result}) not in __map(__id, {name})")
            else:
                tests.append(f"{result} is not {name}")
        return " and ".join(tests)

    def _emit_node_creation(self, eager_call: Sequence[str]) -> list[str]:
        """Emit `Builder.add_node`, inlined, after a cached check of the operand types.

        `eager_call` runs unless the op has operands and all are values of the current block.
        """
        are_local = " and ".join(_emit_local_test(name, port) for name, port in self._ports)
        type_keys = [_emit_type_key(name, port) for name, port in self._ports]
        arguments = f"{self._inputs}, {self._keywords}"
        lines = [
            "__block = __scope.recording",
            "try:",
            f"    __are_local = {are_local or not eager_call}",
            "except __NOT_A_TENSOR:",
            "    __are_local = False",
            "if not __are_local:",
            *_indent_lines(eager_call),
            f"    {self._inputs} = __operator.capture_inputs(__scope, {arguments})",
            *self._emit_dynamic_input_tuples(),
            f"__key = (__scope.target, {_join_items([*self._emit_keyword_keys(), *type_keys])})",
            "__checked = __find_checked_node(__key)",
            "if __checked is None:",
            f"    __checked = __operator.check_node(__key, __scope.target, {arguments})",
            "__node = __new(__Node)",
            f"__node.operand_groups = {self._inputs}",
            "__node.keyword_values = __checked.keyword_values",
            "__node.block = __node.next_link = __block",
            "__node.previous_link = __last = __block.previous_link",
            "__last.next_link = __block.previous_link = __node",
            *(_emit_use_record(name, port) for name, port in self._ports),
        ]
        for index, port in enumerate(self._spec.outputs):
            result, result_type = self._result_names[index], f"__checked.result_types[{index}]"
            if port.kind == "required":
                lines += [
                    f"{result} = __new(__Value)",
                    f"{result}.type = {result_type}",
                    f"{result}.block = __block",
                    f"{result}.constant_value = None",
                    f"{result}.recorded_users = []",
                    f"{result}.node = __node",
                ]
            else:
                lines.append(f"{result} = __make_result_group({result_type}, __block, __node)")
        lines.append(f"__node.result_groups = ({_join_items(self._result_names)})")
        if needs_finalization(self._spec):
            lines.append("__finalize_node(__node)")
        return lines


def _emit_use_record(name: str, port: Port) -> str:
    if port.kind == "dynamic":
        return f"for __item in {name}: __item.recorded_users.append(__node)"
    statement = f"{name}.recorded_users.append(__node)"
    return f"if {name} is not None: {statement}" if port.kind == "optional" else statement


def _emit_local_test(name: str, port: Port) -> str:
    if port.kind == "dynamic":
        return f"__are_all_in_block({name}, __block)"
    test = f"{name}.block is __block"
    return f"({name} is None or {test})" if port.kind == "optional" else test


def _emit_type_key(name: str, port: Port) -> str:
    if port.kind == "dynamic":
        return f"__tuple([__item.type.text for __item in {name}])"
    key = f"{name}.type.text"
    if port.values:
        key = f"({key}, __read_values({name}.constant_value))"
    return f"None if {name} is None else {key}" if port.kind == "optional" else key
