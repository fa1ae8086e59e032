"""C++ with subtle semantics, evaluated through an OpDef. g++ confirms the result of each case."""

import os
import shutil
import subprocess

import pytest

from support import load_definitions

MACROS = "#define H ge::DT_FLOAT16\n#define F ge::DT_FLOAT\n#define V std::vector<ge::DataType>\n"
OP = """class Op : public OpDef { public: explicit Op(const char* name) : OpDef(name) {
Input("x").DataType({Pick() ? H : F}); Output("y").Follow("x"); } }; OP_ADD(Op);"""
HEADERS = ["algorithm", "array", "cmath", "cstdint", "cstdio", "cstring", "limits", "map"]
HEADERS += ["numeric", "set", "sstream", "vector"]
GE = "using namespace ge; "

# In C++ each body returns true. The last item is opreg's error, if it has one.
CASES = [
    (
        "int N = 1; template <int N> int Get() { return N; }",
        "return Get<2>() == 2;",
        None,
    ),
    (
        "int N = 1; template <int N> struct S { int n = N; };",
        "S<2> s; return s.n == 2;",
        "template parameter N",
    ),
    (
        "const int N = 3; template <size_t N> int Len(std::array<int, N> a) { return a.size(); }",
        "std::array<int, 2> a = {1, 2}; return Len(a) + N == 5;",
        None,
    ),
    ("enum class My { A, DT_FLOAT };", "return (int)My::DT_FLOAT == 1;", None),
    ("namespace my { enum { DT_FLOAT = 7 }; }", "return my::DT_FLOAT == 7;", None),
    ("namespace my { enum { DT_FLOAT = 7 }; }", "return ge::DT_FLOAT == 0;", None),
    (GE + "namespace my { int DT_FLOAT = 7; }", "return DT_FLOAT == 0;", "write its namespace"),
    (GE + "namespace my { int DT_FLOAT = 7; }", "return my::DT_FLOAT == 7;", None),
    ("V FORMAT_ND = {H};", "return FORMAT_ND[0] == H;", None),
    ("", "V a = {H}, b = {H}; return a.begin() != b.begin();", None),
    ("", "V a = {H}, b = {H}; return &a != &b;", None),
    ("", "V a = {H}; auto& b = a; return a.begin() + 1 == b.end();", None),
    ("", "V a; return a.size() - 1 > 0;", None),
    ("", "return 0u - 1 > 0;", None),
    ("", "unsigned int n = 1; return -1 > n;", None),
    ("", "return 0xFFFFFFFF + 1 == 0;", None),
    ("", "uint8_t n = 255; ++n; return n == 0;", None),
    ("", "unsigned short n = -1; return n == 65535 && n - 65536 < 0;", None),
    ("", "size_t n = 0; n--; int m = n; return n > 0 && m == -1;", None),
    ("", "std::vector<size_t> a; a.push_back(0); return a[0] - 1 > 0;", None),
    ("", "std::vector<uint8_t> a; auto b = a; b.resize(1, 300); return b[0] == 44;", None),
    ("", "std::vector<double> a; a = {1}; return a[0] / 2 > 0;", None),
    (
        "",
        "std::vector<std::vector<uint8_t>> a; a.push_back({}); a[0].push_back(256); "
        "return a[0][0] == 0;",
        None,
    ),
    ("", "std::map<int, uint8_t> m; m[1] = 256; return m[1] == 0;", None),
    ("", "std::pair<int, uint8_t> p = std::make_pair(1, 256); return p.second == 0;", None),
    ("", "bool c = true; return (c ? -1 : 1u) > 0;", None),
    ("", "V a; return (a.empty() ? 0 : a.size()) - 1 > 0;", None),
    ("", "bool c = true; return (c ? 1 : 2.0) / 2 > 0 && (c ? -1 : 1) < 0;", None),
    ("unsigned One() { return 1; }", "return (true ? -1 : One()) > 0;", None),
    ("template <class T> T As(int n) { return n; }", "return As<uint8_t>(256) == 0;", None),
    ("template <class T> T As(int n) { return n; }", "return As<size_t>(0) - 1 > 0;", None),
    ("", "V a = {H}; V b = std::move(a); return a.empty();", "after std::move"),
    ("V T = {H}; V& Get() { return T; }", "V b = std::move(Get()); return T.empty();", "std::move"),
    ("", "V a = {H}; V b = std::move(a); a = {F, F}; return a.size() + b.size() == 3;", None),
    ("", "auto one = [] { return 1u; }; return (true ? -1 : one()) > 0;", "beside a call"),
    ("", "int64_t d = -1; uint32_t n = 3; return d + n == 2 && d < n;", None),
    ("", "int64_t d = -1; d += size_t{3}; return d == 2;", None),
    ("", "int32_t n = 0; n = 1L << 32; return n == 0;", None),
    ("", "float s = 0.7f; return (int)(10 * s) == 7 && (int)(10 * (double)s) == 6;", None),
    ("", "return -7 / 2 == -3 && std::round(-2.5) == -3 && std::ceil(7 / 2.0) == 4;", None),
    ("void Set(int* p) { *p = 2; }", "int n = 1; Set(&n); return n == 2;", None),
    ("", "int a[] = {1, 2, 3}; const int* p = a; p++; return p[1] == 3 && p - a == 1;", None),
    ("", "int a = 1, b = 2, *p = &a; p = &b; *p += 1; return a == 1 && b == 3;", None),
    ("", "int64_t a[] = {-2}; auto p = (const int32_t*)a; return p[0] == -2 && p[1] == -1;", None),
    ("", 'const char* s = ""; return s && s[0] == 0 && strcmp(s, "a") < 0;', None),
    ("", "int n = 0; do { n |= 4; continue; } while (false); return n == 4;", None),
    ("", "if (int n = 2; n > 1) return true; return false;", None),
    ("", "auto [a, b] = std::make_pair(1, 2); return a + b == 3;", None),
    ("", "enum E { A = 2, B }; struct S { E e = B; }; using U = S; return U().e == 3;", None),
    ("struct R { int& n; R(int& m) : n(m) {} };", "int n = 1; R(n).n = 5; return n == 5;", None),
    (
        "struct A { int a = 1; }; struct B { int b = 2; }; "
        "struct C : A, B { int f() { return a + b; } };",
        "C c; c.a = 3; return c.f() == 5;",
        None,
    ),
    (
        "int F1(int) { return 1; } int F1(double) { return 2; }",
        "return F1(1.0) + F1(1) == 3;",
        None,
    ),
    ("int G(int a, int b = 2); int G(int a, int b) { return a + b; }", "return G(1) == 3;", None),
    (
        "namespace a { int N = 1; int Get() { return N; } } namespace b { int N = 2; }",
        "b::N++; return a::Get() + b::N == 4;",
        None,
    ),
    ("template <class T> T Dec(T n) { return n - 1; }", "return Dec(0u) > 0 && Dec(0) < 0;", None),
    (
        "int Sum() { return 0; } "
        "template <class... T> int Sum(int n, T... r) { return n + Sum(r...); }",
        "return Sum(1, 2, 3) == 6;",
        None,
    ),
    ("", "std::set<int> s = {3, 1, 3}; return s.size() == 2 && *s.begin() == 1;", None),
    ("", "std::map<int, int> m; m[4] += 2; return m.at(4) == 2;", None),
    (
        "",
        "std::vector<int> v = {3, 1, 2}; std::sort(v.begin(), v.end()); v.erase(v.begin()); "
        "return std::accumulate(v.begin(), v.end(), 1, std::multiplies<int>()) == 6;",
        None,
    ),
    ("", 'std::ostringstream s; s << "n" << 1; return s.str() + std::to_string(2) == "n12";', None),
    ("", "return std::numeric_limits<uint8_t>::max() == 255 && sizeof(int64_t) == 8;", None),
]


@pytest.mark.parametrize(("declarations", "body", "error"), CASES)
def test_code_evaluates_correctly_or_reports_its_line(write, declarations, body, error):
    reading = load_definitions(
        write("op_def.cpp", f"{MACROS}{declarations} bool Pick() {{ {body} }}\n{OP}")
    )
    if error is None:
        assert reading.problems == []
        assert reading.specs[0].inputs[0].dtype == ("float16",)
    else:
        [problem] = reading.problems
        assert (reading.specs, problem.location.line) == ([], 4)
        assert error in problem.message


@pytest.mark.skipif(not (shutil.which("g++") or os.environ.get("CI")), reason="needs g++")
def test_compiler_evaluates_every_case_to_true(tmp_path):
    code = "".join(f"#include <{name}>\n" for name in HEADERS)
    code += f"namespace ge {{ enum DataType {{ DT_FLOAT, DT_FLOAT16 }}; }}\n{MACROS}"
    for n, (declarations, body, _) in enumerate(CASES):
        code += f"namespace case{n} {{ {declarations} bool Pick() {{ {body} }} }}\n"
    calls = "".join(f'printf("%d", case{n}::Pick());' for n in range(len(CASES)))
    (tmp_path / "cases.cpp").write_text(f"{code}int main() {{ {calls} }}")
    subprocess.run(["g++", "-std=c++17", "-w", "cases.cpp"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "1" * len(CASES)
