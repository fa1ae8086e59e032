"""Every format evaluates a default with the same evaluator, and agrees with g++."""

import json
import os
import shutil
import subprocess

import pytest

from opreg_codegen.mlir.reader.values import parse_default
from support import load_definitions

CASES = [
    ("1 | 2", 3),
    ("6 & 3 ^ 8", 10),
    ("~0", -1),
    ("7 - 2 - 1", 4),
    ("-7 % 3", -1),
    ("256 >> 2", 64),
    ("2 > 1 ? 4 : 5", 4),
    ("(uint8_t)-1", 255),
    ("static_cast<int8_t>(200)", -56),
    ("std::numeric_limits<int32_t>::max() - 1", 2**31 - 2),
    ("-0.0", -0.0),
    ("1 / 2 + 0.25f", 0.25),
]
TEMPLATES = {
    "proto.h": "REG_OP(Op).ATTR(a, GE_TYPE, VALUE).OP_END_FACTORY_REG(Op)",
    "def.cpp": """class Op : public OpDef { public: explicit Op(const char* name) : OpDef(name) {
        Attr("a").AttrType(OPTIONAL).GE_TYPE(VALUE); } }; OP_ADD(Op);""",
    "attrs.h": """struct OpAttrs : AttrsNode { CPP_TYPE a; static void RegisterReflection() {
        refl::ObjectDef<OpAttrs>().def_ro("a", &OpAttrs::a, refl::DefaultValue(VALUE)); }
        TVM_FFI_DECLARE_OBJECT_INFO_FINAL("a.attrs.Op", OpAttrs, AttrsNode); };""",
    "msopgen.json": """{"op": "Op", "attr": [
        {"name": "a", "param_type": "optional", "type": "ATTR_TYPE", "default_value": "VALUE"}]}""",
}


@pytest.mark.parametrize(("code", "expected"), CASES)
def test_all_formats_evaluate_a_default_alike(write, code, expected):
    attr_type = type(expected).__name__
    defaults = {"TableGen": repr(parse_default(code, attr_type))}
    for file_name, template in TEMPLATES.items():
        text = template.replace("GE_TYPE", attr_type.title()).replace("ATTR_TYPE", attr_type)
        text = text.replace("CPP_TYPE", {"int": "int64_t", "float": "double"}[attr_type])
        reading = load_definitions(write(file_name, text.replace("VALUE", code)))
        assert reading.problems == []
        defaults[file_name] = repr(reading.specs[0].attrs[0].default)
    assert defaults == dict.fromkeys(defaults, repr(expected))


@pytest.mark.skipif(not (shutil.which("g++") or os.environ.get("CI")), reason="needs g++")
def test_expected_values_match_the_compiler():
    assertions = [f"static_assert(({code}) == {json.dumps(value)});" for code, value in CASES]
    source = "\n".join(["#include <cstdint>", "#include <limits>", *assertions])
    command = ["g++", "-std=c++17", "-w", "-fsyntax-only", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
