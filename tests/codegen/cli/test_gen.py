import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from opreg.support.plugins import find_plugins
from opreg_codegen.provenance import remove_provenance
from support import make_op_yaml

parametrize_format = pytest.mark.parametrize("format", find_plugins("writers"))


def test_check_fails_on_missing_and_stale_output(write, cli):
    write("ops.yaml", make_op_yaml("doc: one"))
    assert cli("gen", "ops.yaml", "--check")[::2] == (1, "./test.py: missing; run opreg gen\n")
    assert [cli("gen", "ops.yaml", *flags)[0] for flags in ([], ["--check"])] == [0, 0]
    write("ops.yaml", make_op_yaml("doc: two"))
    assert cli("gen", "ops.yaml", "--check")[::2] == (1, "./test.py: stale; run opreg gen\n")


def test_user_file_is_never_replaced(write, cli):
    write("test.py", "user data")
    status, _, err = cli("gen", write("ops.yaml", make_op_yaml("doc: one")))
    assert (status, Path("test.py").read_text()) == (1, "user data")
    assert "did not generate this file" in err


@pytest.mark.parametrize("disposition", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_interrupted_write_keeps_existing_files(write, cli, disposition):
    def read_output_files():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    small = write("a.yaml", make_op_yaml("doc: one").replace("test", "a"))
    cli("gen", small, write("ops.yaml", make_op_yaml("doc: one")), "-o", "out")
    before = read_output_files()
    write(small, make_op_yaml("doc: two").replace("test", "a"))
    write("ops.yaml", make_op_yaml(f"doc: {'x' * 20_000}"))
    # At this limit the system refuses the write, and kills a process that has not opted out.
    script = (
        "import resource, signal; from opreg_codegen.cli import main;"
        f"signal.signal(signal.SIGXFSZ, signal.{disposition});"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)); main()"
    )
    command = [sys.executable, "-B", "-c", script, "gen", small, "ops.yaml", "-o", "out"]
    process = subprocess.run(command, capture_output=True, text=True)
    after = read_output_files()
    if disposition == "SIG_IGN":
        assert (process.returncode, process.stderr) == (1, "out/test.py: File too large\n")
    else:
        assert process.returncode == -signal.SIGXFSZ
        (staged_path,) = after.keys() - before
        assert cli("gen", small, "-o", "out/new")[0] == 0
        assert after.pop(staged_path).count(b"\n") == Path("out/new/a.py").read_bytes().count(b"\n")
    assert after == before


def test_invalid_op_does_not_block_others_or_replace_existing_output(write, cli):
    text = "dialect: test\nops: {Good: {doc: %s}, Bad: {doc: 1}}"
    assert cli("gen", write("ops.yaml", text % "one"))[0] == 1
    assert "--skip-bad" in cli("gen", write("ops.yaml", text % "two"))[2]
    assert runpy.run_path("test.py")["good"].spec.doc == "one"
    cli("gen", "ops.yaml", "--skip-bad")
    assert runpy.run_path("test.py")["good"].spec.doc == "two"


@pytest.mark.parametrize("choice", ["first", "last"])
def test_duplicate_op_requires_on_duplicate(write, cli, choice):
    paths = [write(f"{name}.yaml", make_op_yaml(f"doc: {name}")) for name in ("first", "last")]
    status, _, err = cli("gen", *paths)
    assert (status, os.path.exists("test.py")) == (1, False)
    assert "first.yaml:3: Op: also defined at last.yaml:3" in err
    assert cli("gen", *paths, "--on-duplicate", choice)[0] == 0
    assert runpy.run_path("test.py")["op"].spec.doc == choice


def test_dialects_that_differ_only_in_case_are_rejected(write, cli):
    write("ops.yaml", "dialect: a\nops: {Op: }\n---\ndialect: A\nops: {Op: }")
    assert "would replace each other" in cli("gen", "ops.yaml")[2]


def test_cpp_keyword_is_rejected_as_ge_class_name(write, cli):
    write("ops.yaml", "dialect: d\nops:\n  static_cast:\n    inputs: {x: float32}")
    assert "cannot name a C++ class" in cli("gen", "ops.yaml", "--to", "ge", "-o", "out")[2]


def format_dialect(dialect, *op_names):
    body = "{inputs: {x: 'float32[N]'}, outputs: {y: 'float32[N]'}, attrs: {k: int}}"
    return f"dialect: {dialect}\nops:\n" + "".join(f"  {name}: {body}\n" for name in op_names)


def list_files(directory):
    return {path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file()}


@parametrize_format
@pytest.mark.parametrize("removed", ["op", "dialect", "file"])
def test_files_of_removed_ops_fail_check_until_pruned(write, cli, format, removed):
    write("src/a.yaml", format_dialect("alpha", "A", "B"))
    write("src/b.yaml", format_dialect("beta", "C"))
    command = ["gen", "src", "--to", format, "-o"]
    assert cli(*command, "out")[0] == 0
    before = list_files("out")
    if removed == "op":
        write("src/a.yaml", format_dialect("alpha", "A"))
    elif removed == "dialect":
        write("src/b.yaml", format_dialect("gamma", "D"))
    else:
        os.remove("src/b.yaml")
    assert cli(*command, "out", "--check")[0] == 1
    assert cli(*command, "out")[0] == cli(*command, "clean")[0] == 0
    assert before <= list_files("out")
    status, _, err = cli(*command, "out", "--check")
    orphans = list_files("out") - list_files("clean")
    assert status == bool(orphans)
    assert all(f"{path}: no longer generated" in err for path in orphans)
    assert cli(*command, "out", "--prune")[0] == cli(*command, "out", "--check")[0] == 0
    assert list_files("out") == list_files("clean")


def test_formats_and_sources_can_share_output_directory(write, cli):
    paths = [write(f"{name}.yaml", format_dialect(name, name.upper())) for name in "ab"]
    commands = [
        ["gen", path, "--to", format, "-o", "out"]
        for path in paths
        for format in find_plugins("writers")
    ]
    for option in ("--prune", "--check"):
        assert [cli(*command, option)[0] for command in commands] == [0] * len(commands)


def test_prune_keeps_copies_and_files_of_unreadable_ops(write, cli):
    cli("gen", write("ops.yaml", format_dialect("a", "A", "B")), "--to", "docs", "-o", "out")
    write("out/a/copy.md", Path("out/a/A.md").read_bytes())
    assert cli("gen", "ops.yaml", "--to", "docs", "-o", "out", "--prune")[0] == 0
    write("ops.yaml", format_dialect("a", "A") + "  B: {doc: 1}")
    assert cli("gen", "ops.yaml", "--to", "docs", "-o", "out", "--prune", "--skip-bad")[0] == 1
    assert {"B.md", "copy.md"} <= set(os.listdir("out/a"))


@parametrize_format
def test_output_of_another_source_is_replaced_only_with_force(write, cli, format):
    write("my a.yaml", format_dialect("acme", "A"))
    write("b.yaml", format_dialect("acme", "A").replace("k:", "n:"))
    options = ["--to", format, "-o", "out"]
    assert cli("gen", "my a.yaml", *options)[0] == 0
    status, _, err = cli("gen", "b.yaml", *options)
    assert (status, "it was generated from my a.yaml" in err) == (1, True)
    assert cli("gen", "my a.yaml", *options, "--check")[0] == 0
    assert cli("gen", "b.yaml", *options, "--force")[0] == 0
    assert cli("gen", "b.yaml", *options, "--check")[0] == 0


def test_sources_may_be_added_renamed_and_selected_by_dialect(write, cli):
    write("src/a.yaml", format_dialect("acme", "A"))
    assert cli("gen", "src/a.yaml")[0] == 0
    write("src/b.yaml", format_dialect("acme", "B"))
    write("src/other.yaml", format_dialect("other", "C"))
    assert cli("gen", "src")[0] == 0
    assert cli("gen", "src/a.yaml")[0] == cli("gen", "src", "--exclude", "b.yaml")[0] == 1
    assert cli("gen", write("src/other.yaml", format_dialect("other", "D")))[0] == 0
    os.rename("src/b.yaml", "src/c.yaml")
    assert cli("gen", "src")[:2] == (0, "wrote ./acme.py\n")


def test_module_without_provenance_record_is_protected_by_its_locations(write, cli):
    cli("gen", write("a.yaml", format_dialect("acme", "A")))
    write("acme.py", remove_provenance(Path("acme.py").read_text()).encode())
    assert cli("gen", "a.yaml", "--check")[0] == 0
    assert "generated from a.yaml" in cli("gen", write("b.yaml", format_dialect("acme", "B")))[2]
    assert cli("gen", write("a.yaml", format_dialect("acme", "C")))[:2] == (0, "wrote ./acme.py\n")


def test_installed_op_does_not_replace_output_of_its_dialect(write, cli):
    assert (
        cli("gen", "ccl.allreduce", "--to", "yaml")[0] == cli("gen", "ccl", "--to", "yaml")[0] == 0
    )
    assert "sources: installed:ccl)" in Path("ccl.yaml").read_text()
    assert "generated from ccl;" in cli("gen", "ccl.allreduce", "--to", "yaml")[2]


def test_generating_no_file_is_an_error(write, cli):
    status, _, err = cli("gen", write("ops.yaml", format_dialect("a", "static_cast")), "--to", "ge")
    assert (status, "generates no file" in err) == (1, True)
