"""Checks generated headers with g++ and apache-tvm-ffi, and built-in attrs against TVM."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from opreg.model.attrs import parse_attr_type
from opreg.runtime.registry import load_all_installed_ops, load_installed_ops
from opreg_codegen.tvm.spellings import get_type_key
from support import load_definitions, make_op_yaml

STUB_HEADERS = {
    "tvm/relax/expr.h": """
        #pragma once
        #include <tvm/ffi/object.h>
        namespace tvm {
        struct AttrsNode : ffi::Object {
          TVM_FFI_DECLARE_OBJECT_INFO("test.Attrs", AttrsNode, ffi::Object);
        };
        }
    """,
    "tvm/tirx/index_map.h": """
        #pragma once
        #include <tvm/ffi/object.h>
        namespace tvm::tirx {
        struct IndexMapNode : ffi::Object {
          TVM_FFI_DECLARE_OBJECT_INFO_FINAL("test.IndexMap", IndexMapNode, ffi::Object);
        };
        struct IndexMap : ffi::ObjectRef {
          TVM_FFI_DEFINE_OBJECT_REF_METHODS_NULLABLE(IndexMap, ffi::ObjectRef, IndexMapNode);
        };
        }
    """,
}
TEXT = "*/ /* }] \"q\" 'r' {{ x }} <script> ??/ \\brief @file \u4e2d \\\n\n  #endif \\"
DEFAULTS = {
    "class": ("int", -(2**63)),
    "errno": ("float", float("-inf")),
    "_type_key": ("float | int", 1e-7),
    "ffi": ("str", TEXT + "\0\ufffd1"),
    "OpAttrs": ("bytes", b"\xff\0a"),
    "int64_t": ("dtype", "float8_e4m3fn"),
    "nested": ("list[list[int]]", [[1]]),
    "flags": ("list[bool] | None", [True]),
    "nothing": ("int | None", None),
    "named": ("named_attrs", {"k": [[1.5]], "m": {"n": "a"}}),
}
REFLECT = """
import sys, tvm_ffi
from collections.abc import Mapping, Sequence
library = tvm_ffi.load_module(sys.argv[1])
def plain(value):
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    for kind in (tvm_ffi.core.DataType, tvm_ffi.dtype, str, bytes):
        if isinstance(value, kind):
            return bytes(value) if kind is bytes else str(value)
    return list(map(plain, value)) if isinstance(value, Sequence) else value
info = tvm_ffi.core._lookup_or_register_type_info_from_type_key("test.attrs.OpAttrs")
print(ascii({f.name: (f.doc, f.c_has_default, plain(f.c_default)) for f in info.fields}))
"""


def write_edge_case_op(write):
    lines = [f"import opreg\ninf = float('inf')\nop = opreg.reg_op('test.Op').doc({TEXT!a})"]
    lines += [
        f"op.attr({n!r}, {t!r}, {d!a}, doc={TEXT!a}, required=False)"
        for n, (t, d) in DEFAULTS.items()
    ]
    return write("ops.py", "\n".join([*lines, "op.register()"]))


def get_header_view(spec):
    """What a header holds. In TVM, an attr that may be left out is an Optional."""

    def get_field_view(attr):
        may_be_absent = not attr.required and attr.default is None
        attr_type = parse_attr_type(attr.type + " | None" * may_be_absent)
        return attr.name, str(attr_type), attr.required, attr.default, attr.doc

    return spec.qualified_name, spec.doc, get_type_key(spec), list(map(get_field_view, spec.attrs))


def test_headers_compile_and_reflect_what_was_defined(write, cli):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    dialects = sorted({operator.spec.dialect for operator in load_all_installed_ops().values()})
    assert cli("gen", write_edge_case_op(write), *dialects, "--to", "tvm")[0] == 0
    for name, text in STUB_HEADERS.items():
        write(f"include/{name}", text)
    write("all.cc", "".join(f'#include "{dialect}_attrs.h"\n' for dialect in dialects))
    write(
        "one.cc",
        '#include "test_attrs.h"\n'
        "TVM_FFI_STATIC_INIT_BLOCK() { tvm::relax::test::RegisterTestAttrs(); }\n",
    )
    root = Path(tvm_ffi.__file__).parent
    flags = ["g++", "-std=c++17", "-Wall", "-Werror", "-Iinclude", "-isystem", root / "include"]
    build = ["-shared", "-fPIC", "one.cc", "-o", "one.so", f"-L{root / 'lib'}", "-ltvm_ffi"]
    jobs = [
        subprocess.Popen([*flags, *more], stderr=subprocess.PIPE, text=True)
        for more in (["-fsyntax-only", "all.cc"], build)
    ]
    assert [(job.communicate()[1], job.returncode) for job in jobs] == [("", 0)] * 2
    process = subprocess.run(
        [sys.executable, "-c", REFLECT, "./one.so"], capture_output=True, text=True
    )
    expected = {name: (TEXT, True, default) for name, (_, default) in DEFAULTS.items()}
    assert process.stdout.strip() == ascii(expected), process.stderr


def test_reserved_names_and_special_defaults_round_trip(write, cli):
    assert cli("gen", write_edge_case_op(write), "--to", "tvm")[::2] == (0, "")
    reading = load_definitions("test_attrs.h")
    assert not reading.problems
    assert list(map(get_header_view, reading.specs)) == list(
        map(get_header_view, load_definitions("ops.py").specs)
    )


@pytest.mark.parametrize(
    "dialect", sorted({op.spec.dialect for op in load_all_installed_ops().values()})
)
def test_installed_dialect_round_trips(write, cli, dialect):
    _, _, err = cli("gen", dialect, "--to", "tvm")
    specs = [op.spec for op in load_installed_ops(dialect).values() if op.spec.attrs]
    read_specs = {spec.name: spec for spec in load_definitions(f"{dialect}_attrs.h").specs}
    assert list(read_specs) == [spec.name for spec in specs]
    for spec in specs:
        (*expected, expected_attrs), (*actual, actual_attrs) = (
            get_header_view(spec),
            get_header_view(read_specs[spec.name]),
        )
        assert expected == actual
        for one, other in zip(expected_attrs, actual_attrs, strict=True):
            prefix = f" {spec.name}: attr {one[0]!r} "
            assert one == other or any(
                prefix + text in err for text in ("is written", "loses its def")
            )


def test_unsupported_features_warn(write, cli):
    body = """
        inputs: {x: int8}
        attrs:
          k: {type: int, min: 0, choices: [1]}
          both: {type: int, required: true, default: 1}
          to: {type: dtype, default: hifloat8}
          map: {type: index_map, default: (i) -> (i)}
        regions: {body: }
        effect: stateful
    """
    status, _, err = cli("gen", write("ops.yaml", make_op_yaml(body) + "  Bare:\n"), "--to", "tvm")
    assert status == 0
    for part in (
        "leaves out the ports, dtypes and shape rules; the subgraphs; the effects",
        "no struct for an op with no attrs: Bare",
        "attr 'k' loses its min and choices",
        "attr 'both' loses its default",
        "attr 'to' loses its default: DLPack has no dtype hifloat8",
        "attr 'map' loses its default",
    ):
        assert part in err


def test_ops_share_a_struct_only_by_alias(write, cli):
    shared = "{aliases: {tvm: a.attrs.SumAttrs}, attrs: {axis: %s}}"
    text = f"dialect: a\nops:\n  mean: {shared % 'int'}\n  sum: {{attrs: {{k: int}}}}\n  max: "
    cli("gen", write("ops.yaml", text + shared % "int"), "--to", "tvm")
    keys = {spec.name: get_type_key(spec) for spec in load_definitions("a_attrs.h").specs}
    assert keys == {
        "mean": "a.attrs.SumAttrs",
        "max": "a.attrs.SumAttrs",
        "sum": "a.attrs.SumAttrs_",
    }
    status, _, err = cli("gen", write("ops.yaml", text + shared % "float"), "--to", "tvm")
    assert (status, "max and mean have the type key a.attrs.SumAttrs" in err) == (1, True)


# The differences that docs/tvm.md explains.
NOT_IN_THE_WHEEL = {"axis_separators", "input_axis_separators"}
WIDER_THAN_THE_STRUCT = {"expand_dims.axis", "squeeze.axis", "tile.repeats"}
WHEEL_TYPES = {
    "ffi.String": "str",
    "tirx.IndexMap": "index_map",
    "ir.Expr": "bool | int | float",
    "ffi.Object": "int | list[int]",
}


def translate_wheel_type(schema):
    parts = [translate_wheel_type(item) for item in schema.get("args", ())]
    forms = {"Optional": "{} | None", "ffi.Array": "list[{}]", **WHEEL_TYPES}
    return forms.get(schema["type"], schema["type"]).format(*parts)


# In a process of its own, as TVM loads an LLVM and the OpenCL tests load another.
WHEEL = """
import inspect, json
from tvm.relax import op
infos = [getattr(item, "__tvm_ffi_type_info__", None) for item in vars(op.op_attrs).values()]
structs = {
    info.type_key: [
        (f.name, json.loads(f.metadata["type_schema"]), [f.c_default] * f.c_has_default)
        for f in info.fields
    ]
    for info in filter(None, infos)
}
defaults = {
    f"{dialect}.{name}": {
        p.name: [p.default] * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
    }
    for dialect, module in (("relax", op), ("ccl", op.ccl))
    for name, function in vars(module).items()
    if inspect.isfunction(function)
}
print(json.dumps([structs, defaults], default=str))
"""


def test_builtin_attrs_match_the_tvm_wheel():
    if not find_spec("tvm"):
        pytest.skip("needs apache-tvm")
    structs, defaults = json.loads(subprocess.check_output([sys.executable, "-c", WHEEL]))
    specs = [op.spec for dialect in ("relax", "ccl") for op in load_installed_ops(dialect).values()]
    assert sum(bool(spec.attrs) for spec in specs) == 22
    for spec in specs:
        attrs = [attr for attr in spec.attrs if attr.name not in NOT_IN_THE_WHEEL]
        fields = structs[get_type_key(spec)] if attrs else []
        for attr, (name, schema, in_struct) in zip(attrs, fields, strict=True):
            wider = "int | " * (f"{spec.name}.{attr.name}" in WIDER_THAN_THE_STRUCT)
            assert (attr.name, attr.type) == (name, wider + translate_wheel_type(schema))
            default = [] if attr.required else [attr.default]
            assert default == defaults[spec.qualified_name][name]
            assert in_struct in ([], default)
