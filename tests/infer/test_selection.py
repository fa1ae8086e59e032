import numpy as np
import pytest

import opreg
from opreg.model.dtypes import DTYPES
from opreg.model.formats import FORMATS
from support import T, define_op, expect_call_error, make_zeros


@pytest.mark.parametrize("dtype", DTYPES)
def test_port_accepts_only_its_declared_dtype(dtype):
    op = define_op(
        f"inputs: {{x: {dtype.upper()}}}\noutputs: {{y: {dtype}}}\nmoves_data: true", np.copy
    )
    assert op.infer(T(dtype)).dtype == dtype
    for other in DTYPES.keys() - {dtype}:
        with expect_call_error(f"input 'x' must be {dtype}, got {other}"):
            op.infer(T(other))
    for other in (name for name in DTYPES if DTYPES[name].kind != "opaque"):
        if other == dtype:
            assert op(make_zeros(2, dtype=dtype)).dtype == opreg.numpy_dtype(dtype)
        else:
            with expect_call_error(f"got {other}"):
                op(make_zeros(2, dtype=other))


def test_format_count_matches_the_ge_enum():
    assert len(set(FORMATS)) == 55


@pytest.mark.parametrize("format", FORMATS)
def test_port_accepts_only_its_declared_format(format):
    port = f"{{type: int8, formats: [{format}]}}"
    op = define_op(f"inputs: {{x: {port}}}\noutputs: {{y: {port}}}")
    assert op.infer(T("int8", None, format.lower())).format == format
    for other in set(FORMATS) - {format}:
        with expect_call_error(f"input 'x' must be in format {format}, got {other}"):
            op.infer(T("int8", None, other))


def test_type_variable_couples_ports_and_dtype_set_does_not():
    op = define_op("""
        types: {T: floating}
        inputs: {a: T, b: T, i: IndexNumberType, j: IndexNumberType}
        outputs: {y: T}
    """)
    assert op.infer(T("float16"), T("float16"), T("int32"), T("int64")) == T("float16")
    with expect_call_error(
        "b is float32, but a set T to float16. Nearest supported: a, b all float16."
    ):
        op.infer(T("float16"), T("float32"), T("int32"), T("int32"))


def test_promoted_variable_gives_the_output_dtype():
    op = define_op(
        """
        types: {A: any, B: any, C: "promote(A, B)"}
        inputs: {a: A, b: B}
        outputs: {y: C}
        """,
        lambda a, b: a + b,
    )
    assert op(make_zeros(2, dtype="int64"), make_zeros(2, dtype="float16")).dtype == np.float16
    assert op(make_zeros(2, dtype="float16"), 2.5).dtype == np.float16
    with expect_call_error("uint32 and int8 have no common dtype"):
        op.infer(T("uint32"), T("int8"))


def test_attr_gives_the_output_dtype():
    op = define_op("""
        types: {U: {dtypes: [int8, int4], attr: code}}
        attrs: {to: {type: dtype, choices: [float16, float32]}, code: {type: int, default: 2}}
        outputs: {y: to, z: U}
    """)
    assert op.infer(to=np.float16) == (T("float16"), T("int8"))
    assert op.infer(to="fp32", code=29) == (T("float32"), T("int4"))
    with expect_call_error("attr 'code' must give int8 or int4, got float32"):
        op.infer(to="float16", code=0)
    with expect_call_error("attr 'to' must be 'float16' or 'float32', got 'int8'"):
        op.infer(to="int8")


def test_per_tensor_variable_matches_lists_elementwise():
    op = define_op("""
        types: {L: {dtypes: integer, per_tensor: true}}
        inputs: {a: {type: L, dynamic: true}, b: {type: L, dynamic: true}}
        outputs: {y: {type: L, dynamic: true, count: len(a)}}
    """)
    mixed = [T("int8"), T("int64")]
    assert op.infer(mixed, mixed) == tuple(mixed)
    with expect_call_error("b is ['int64', 'int8'], but a set L to ['int8', 'int64']"):
        op.infer(mixed, mixed[::-1])


class TestRows:
    op = staticmethod(
        define_op(
            """
            inputs: {x: [int8, float16], w: [int8, float16]}
            outputs: {y: [float16, int32]}
            rows:
              - {x: float16, w: float16, y: float16}
              - {x: int8, w: int8, y: float16}
              - {x: int8, w: int8, y: int32}
            targets:
              big:
              small:
                rows: [{x: int8, w: int8 FRACTAL_NZ, y: int32 FRACTAL_NZ}]
            """,
            lambda x, w: x * w,
        )
    )

    def test_input_types_select_the_row(self):
        assert self.op.infer(T("float16"), T("float16"), target="big") == T("float16")
        weight = T("int8", None, "FRACTAL_NZ")
        assert self.op.infer(T("int8"), weight, target="small") == T("int32", None, "FRACTAL_NZ")

    def test_unmatched_combination_reports_the_nearest_row(self):
        with expect_call_error(
            "no row has x float16, w int8. Nearest supported: x float16, w float16"
        ):
            self.op.infer(T("float16"), T("int8"))
        with expect_call_error(
            "Op on small: no row has", "Nearest supported: x int8, w int8 FRACTAL_NZ"
        ):
            self.op.infer(T("int8"), T("int8"), target="small")

    def test_dtype_keyword_selects_among_matching_rows(self):
        x = np.int8([3])
        assert self.op.infer(x, x).dtype is None
        assert self.op(x, x, y_dtype="int32").dtype == np.int32
        with expect_call_error("output 'y' could be float16 or int32; pick one with y_dtype="):
            self.op(x, x)
        with expect_call_error("no row has x float16, w float16, y int32"):
            self.op.infer(T("float16"), T("float16"), y_dtype="int32")

    def test_target_rows_are_checked_before_the_kernel_runs(self):
        with opreg.backend(target="small"), expect_call_error("Op on small: no row"):
            self.op(np.float16([1]), np.float16([1]))

    def test_unknown_target_suggests_the_nearest_name(self):
        with expect_call_error("unknown target 'smal'; did you mean 'small'?"):
            self.op.infer(T("int8"), T("int8"), target="smal")


def test_input_named_target_renames_the_target_keyword():
    op = define_op("inputs: {target: [int8, int32]}\ntargets: {chip: {types: {target: int8}}}")
    assert op.infer(target=T("int32")) is None
    with expect_call_error("Op on chip: input 'target' must be int8"):
        op.infer(target=T("int32"), target_="chip")
