"""The exit status and output file of `opreg diff`. The comparison itself is tested separately."""

from pathlib import Path

from support import ROOT, make_op_yaml


def test_comparing_nothing_is_an_error(write, cli):
    write("tree/ops.yaml", make_op_yaml("doc: one"))
    status, _, err = cli("diff", "tree")
    assert (status, "nothing was compared" in err) == (1, True)


def test_selected_op_without_counterpart_is_an_error(write, cli):
    write("a.yaml", "dialect: a\nops: {Shared: , Single: }")
    write("b.yaml", "dialect: b\nops: {Shared: }")
    assert cli("diff", "a.yaml", "b.yaml", "--op", "Shared")[0] == 0
    status, _, err = cli("diff", "a.yaml", "b.yaml", "--op", "Shared", "--op", "Single")
    assert (status, "'Single' has no second definition" in err) == (1, True)


def test_accept_replaces_only_baselines(write, cli):
    cli("gen", write("ops.yaml", make_op_yaml("doc: one")))
    command = ["diff", ROOT / "examples/soft_cap", "--accept", "--baseline"]
    for path in ("ops.yaml", "test.py"):
        before = Path(path).read_bytes()
        assert (cli(*command, path)[0], Path(path).read_bytes()) == (1, before)
    assert cli(*command, "drift.json")[0] == cli(*command, "drift.json")[0] == 0
