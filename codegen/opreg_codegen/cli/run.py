"""`opreg run`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import opreg
from opreg.device.tensors import copy_tensor, get_tensor_type, to_host
from opreg.infer.rules.operators import StepLimitError
from opreg.model.dtypes import get_dtype_name
from opreg.runtime.operator import Operator
from opreg.support.arguments import (
    flatten_argument,
    flatten_arguments,
    map_argument,
    unpack_results,
)
from opreg.support.errors import CallError
from opreg.support.messages import join_words
from opreg_codegen.cli.arguments import OpArguments
from opreg_codegen.cli.array_files import check_is_new, save_arrays
from opreg_codegen.cli.loading import (
    add_reader_options,
    exit_if,
    print_diagnostics,
    read_paths,
    select_operators,
)
from opreg_codegen.cli.programs import ProgramArguments, is_program, read_programs, select_function
from opreg_codegen.cli.terminal import print_text

if TYPE_CHECKING:
    from opreg.testing.cases.records import Call

type _RankFunction = Callable[[int], dict[str, object]]
"""Runs on one rank, and returns its outputs by name."""


@click.command("run")
@click.argument("op")
@click.argument("assignments", metavar="[NAME=VALUE | FILE.npz]...", nargs=-1)
@click.option(
    "-f",
    "--file",
    metavar="PATH",
    help="The file or directory that defines OP, or a program's ops.",
)
@click.option(
    "--function", metavar="NAME", help="The function of a program [its only one, or main]."
)
@click.option("-o", "--output", metavar="FILE.npz", help="Save the outputs in a new file.")
@click.option("--dtype", help="The dtype of random inputs that can have it.")
@click.option("--seed", default=0, type=click.IntRange(0), help="The seed of random inputs [0].")
@click.option("--backend", metavar="NAME", help="Run on this backend, and not the reference.")
@click.option("--target", metavar="CHIP", help="Also check the call against this chip's limits.")
@click.option("--ranks", type=click.IntRange(1), help="Run on this many ranks, for a collective.")
@add_reader_options
def run_op(
    op: str,
    assignments: Sequence[str],
    file: str | None,
    function: str | None,
    output: str | None,
    dtype: str | None,
    seed: int,
    backend: str | None,
    target: str | None,
    ranks: int | None,
) -> None:
    """Run an op or a .mlir program on .npy or .npz files, or on seeded random inputs.

    OP is an op's name, or a file that defines just one. NAME is an input, an attr or a dim of the
    op's shape rule. An input's VALUE is a .npy file, a type to fill at random, or numbers; name a
    dynamic input once for each tensor. A .npz file gives inputs by name. Required inputs that are
    left out are random, with small dims. Without any NAME, an op with a case table runs its
    smallest row. A program's inputs are arg0, arg1 and so on.

    \b
    opreg run ge.AddRmsNorm
    opreg run ge.AddRmsNorm x1=a.npy x2='float16[8,64]' epsilon=1e-5 -o out.npz
    opreg run SwiGlu -f ops.yaml N=128 --dtype bfloat16
    opreg run ge.DistributeBarrier group=world world_size=4 --ranks 4
    opreg run program.mlir arg0=a.npy arg2=10
    """
    if output is not None:
        check_is_new(output)
    if is_program(op):
        if dtype is not None:
            raise click.BadParameter("a program states its dtypes", param_hint="--dtype")
        run_rank = _prepare_program(op, file, function, assignments, seed, ranks or 1)
    elif function is not None:
        raise click.BadParameter("it is for a .mlir program", param_hint="--function")
    else:
        run_rank = _prepare_op(_find_operator(op, file), assignments, dtype, seed, target)

    def run_on_backend(rank: int) -> dict[str, object]:
        with opreg.backend(backend, target=target):
            return run_rank(rank)

    if ranks is None:
        results = run_on_backend(0)
    else:
        results = {
            f"rank{rank}.{name}": result
            for rank, rank_results in enumerate(opreg.spawn(run_on_backend, ranks))
            for name, result in rank_results.items()
        }
    _emit_results(results, output)


def _emit_results(results: dict[str, object], output_path: str | None) -> None:
    """Print the type of each result, and print the arrays or save them to `output_path`."""
    arrays = {}
    for name, result in results.items():
        if isinstance(result, opreg.Opaque):
            print_text(f"{name}: {result}", bold=True)
            continue
        print_text(f"{name}: {get_tensor_type(result)}", bold=True)
        arrays[name] = np.asarray(to_host(result))
        if output_path is None:
            print_text(
                np.array2string(arrays[name], threshold=64, precision=5, suppress_small=True)
            )
    if output_path is not None:
        save_arrays(output_path, arrays)


def _prepare_op(
    operator: Operator[Any],
    assignments: Sequence[str],
    dtype: str | None,
    seed: int,
    target: str | None,
) -> _RankFunction:
    arguments = OpArguments(operator, assignments, target)
    ports = operator.spec.outputs
    inputs: Sequence[object]
    call = None if assignments else _make_table_call(operator, dtype, seed, target)
    try:
        inputs, keywords = call or (arguments.generate_inputs(dtype, seed), arguments.keywords)
    except CallError as error:
        if assignments or _exceeds_step_limit(error):
            raise
        if (call := _search_valid_call(operator, dtype, seed, target)) is None:
            raise
        inputs, keywords = call
    if call is not None:
        print_text(f"running {operator.name}({call.format_arguments(operator)})", err=True)

    def run_rank(rank: int) -> dict[str, object]:
        copies = [map_argument(copy_tensor, argument) for argument in inputs]
        results = unpack_results(ports, operator.call(*copies, **keywords))
        return {
            f"{port.name}.{index}" if port.kind == "dynamic" else port.name: tensor
            for port, result in zip(ports, results, strict=True)
            for index, tensor in enumerate(flatten_argument(result))
        }

    return run_rank


def _make_table_call(
    operator: Operator[Any], dtype: str | None, seed: int, target: str | None
) -> "Call | None":
    """Return the call of the smallest of the op's own table rows that has elements and `dtype`."""
    if not operator.spec.workloads:
        return None
    from opreg.testing import own_workloads  # Doubles the start-up time.

    rows = own_workloads.plan_own_workloads(operator, target, "exhaustive").cases
    for row in sorted(filter(own_workloads.count_elements, rows), key=own_workloads.count_elements):
        if dtype is None or get_dtype_name(dtype) in own_workloads.list_input_dtypes(row):
            return own_workloads.generate_call(operator, row, target, np.random.default_rng(seed))
    return None


def _exceeds_step_limit(error: BaseException | None) -> bool:
    """Return whether a rule ran into its step limit, which a search would do for each candidate."""
    return error is not None and (
        isinstance(error, StepLimitError) or _exceeds_step_limit(error.__context__)
    )


def _search_valid_call(
    operator: Operator[Any], dtype: str | None, seed: int, target: str | None
) -> "Call | None":
    """Return a small conformance case, for an op whose rules reject the default shapes."""
    from opreg.testing.cases.generation import CaseGenerator  # Doubles the start-up time.

    if operator.spec.effect or not operator.spec.is_plain:
        return None
    generator = CaseGenerator(operator, seed, target, level="quick")
    sizes = [coverage_target.scenario.sizes for coverage_target in generator.coverage_targets]
    for number in sorted(range(len(sizes)), key=lambda number: sizes[number] != "small"):
        if sizes[number] != "empty" and (case := generator.generate_case(number)):
            dtypes = [get_dtype_name(item.dtype) for item in flatten_arguments(case.call.inputs)]
            if dtype is None or get_dtype_name(dtype) in dtypes:
                return case.call
    return None


def _prepare_program(
    path: str,
    file: str | None,
    function: str | None,
    assignments: Sequence[str],
    seed: int,
    ranks: int,
) -> _RankFunction:
    loader = read_paths([file] if file else [])
    modules = read_programs([path], loader)
    print_diagnostics(loader.errors)
    exit_if(not modules)
    graph = select_function(modules[path], function)
    arguments = ProgramArguments(graph, assignments, ranks)

    def run_rank(rank: int) -> dict[str, object]:
        results = flatten_argument(graph(*arguments.make_inputs(seed, rank)))
        return {f"result{index}": result for index, result in enumerate(results)}

    return run_rank


def _find_operator(op: str, file: str | None) -> Operator[Any]:
    loader = read_paths([file or op])
    print_diagnostics(loader.errors)
    operators = select_operators(loader, [op] if file else [])
    exit_if(not operators)
    if len(operators) > 1:
        specs = [operator.spec for operator in operators[:4]]
        examples = join_words([f"{spec.qualified_name} ({spec.location})" for spec in specs], "and")
        raise click.UsageError(f"{op} is more than one op, among them {examples}; give OP -f PATH")
    return operators[0]
