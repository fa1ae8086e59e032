import pytest

from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.translation_unit import preprocess_file

UNDECIDED = None
DEFINES = {"ON": "1", "VERSION": "80", "OFF": None}


def preprocess_lines(*lines):
    return [token.text for token in preprocess_file("a.cpp", "\n".join(lines), DEFINES)]


def evaluate_directive(directive, *preceding_lines):
    texts = preprocess_lines(*preceding_lines, "start", directive, "yes", "#else", "no", "#endif")
    texts = texts[texts.index("start") + 1 :]
    return {("yes",): True, ("no",): False, (directive, "yes", "#else", "no"): UNDECIDED}[*texts]


@pytest.mark.parametrize(
    ("directive", "expected"),
    [
        ("#ifdef ON", True),
        ("#ifdef OFF", False),
        ("#ifndef OFF", True),
        ("#ifdef OTHER", UNDECIDED),
        ("#if OFF", False),
        ("#if VERSION >= 80 && VERSION < 0x51", True),
        ("#if (VERSION - 80) * 2", False),
        ("#if defined ON && !defined(OFF)", True),
        ("#if defined(OTHER) || ON", True),
        ("#if defined(OTHER) && OFF", False),
        ("#if defined(OTHER) && ON", UNDECIDED),
        ("#if !OTHER", UNDECIDED),
        ("#if INT_MAX > 0", UNDECIDED),
        ('#if __has_include("missing.h")', False),
        ("#if __has_include(<vector>)", UNDECIDED),
    ],
)
def test_condition_uses_three_valued_logic(directive, expected):
    assert evaluate_directive(directive) is expected


@pytest.mark.parametrize(
    ("preceding_lines", "expected"),
    [
        (["#define X"], True),
        (["#undef X"], False),
        (["#ifdef OTHER", "#define X", "#endif"], UNDECIDED),
        (["#define X", "#ifdef OTHER", "#undef X", "#endif"], UNDECIDED),
        (["#ifndef X", "#define X", "#endif"], True),
        (["#ifndef GUARD", "#define GUARD", "#define X", "#endif"], True),
    ],
)
def test_macro_of_an_undecided_branch_is_undecided(preceding_lines, expected):
    assert evaluate_directive("#ifdef X", *preceding_lines) is expected


@pytest.mark.parametrize(
    "lines",
    [
        ["#ifdef OTHER", "#define X a", "#elif 1", "#define X b", "#endif"],
        ["#ifdef OTHER", "#define X a", "#elif 0", "#else", "#define X b", "#endif"],
        ["#define X a", "#ifdef OTHER", "#undef X", "#define X b", "#endif"],
    ],
)
def test_macro_with_an_undecided_body_is_an_error(lines):
    with pytest.raises(CppError, match="macro X has several definitions"):
        preprocess_lines(*lines, "X")


def test_undecided_condition_in_a_skipped_branch_is_dropped():
    assert preprocess_lines("#if 0", "#ifdef OTHER", "a", "#endif", "#endif", "b") == ["b"]


@pytest.mark.parametrize(
    ("use", "expected"), [("F(a)", "a : "), ("F((a, b), c, d)", "( a , b ) : c , d")]
)
def test_variadic_macro_binds_the_remaining_arguments(use, expected):
    assert preprocess_lines("#define F(x, ...) x : __VA_ARGS__", use) == expected.split()
