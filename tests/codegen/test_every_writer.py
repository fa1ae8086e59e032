"""Tests the escaping of special characters in every installed writer.

An op is generated twice: with special characters, and with an x in place of each. With comments
and strings removed, the two results must be the same code.
"""

import ast
import json
import re
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from opreg.support.plugins import find_plugins
from support import load_definitions

SPECIAL_TEXT = (
    'Start */ a /* b }] c [{ d """ e " f \'\'\' g \\ h \\" i \\n {{ j }} {% k %} {0} ${l} %s '
    "<script>m</script> --> `n` | o # p ??/\n"
    "#error q\n"
    "\n"
    '*/ }] ")" r // End \\'
)
PLAIN_TEXT = re.sub(r"[^\w\s]", "x", SPECIAL_TEXT)

_C_STRING = r'"(?:\\.|[^"\\\n])*"'
_LINE_COMMENT = r"//[^\n]*"


def normalize_tokens(text, comment, string):
    """Remove comments and line breaks, and merge adjacent strings into one empty string."""
    matches = re.finditer(rf"({comment})|({string})|\w+|\S", text, re.DOTALL)
    words = ["''" if match[2] else match[0] for match in matches if not match[1]]
    return re.sub(r"''(?: '')+", "''", " ".join(words))


def normalize_cpp(text):
    return normalize_tokens(text.replace("\\\n", ""), rf"/\*.*?\*/|{_LINE_COMMENT}", _C_STRING)


def normalize_tablegen(text):
    """Keep a block comment that opens another, as TableGen's comments nest."""
    comment = rf"/\*(?:(?!/\*).)*?\*/|{_LINE_COMMENT}"
    return normalize_tokens(text, comment, rf"{_C_STRING}|\[\{{.*?\}}\]").replace("'' # ", "")


def normalize_python(text):
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = ""
    return ast.dump(tree)


def normalize_data(value):
    if isinstance(value, dict):
        return {key: normalize_data(item) for key, item in value.items()}
    return list(map(normalize_data, value)) if isinstance(value, list) else type(value)


def normalize_markdown(text):
    html = MarkdownIt("commonmark").enable("table").render(text)
    return [tag for tag in re.findall(r"<[^>]*>", html) if tag != "<br>"]


NORMALIZERS = {
    **dict.fromkeys([".h", ".cc", ".cpp"], normalize_cpp),
    ".td": normalize_tablegen,
    ".mlir": lambda text: normalize_tokens(text, _LINE_COMMENT, _C_STRING),
    ".py": normalize_python,
    ".json": lambda text: normalize_data(json.loads(text)),
    ".yaml": lambda text: normalize_data(yaml.safe_load(text)),
    ".md": normalize_markdown,
}
"""By suffix. A file of any other kind must not hold the text at all."""


def generate_files(write, cli, format, text, directory):
    write(
        f"{directory}/ops.py",
        f"""
import opreg
text = {text!a}
(
    opreg.reg_op("test.Op").doc(text).datatype("T", ["float16", "float32"])
    .input("x", "T[N]", doc=text).output("y", "T[N]", doc=text)
    .attr("mode", str, text, choices=[text], doc=text).require("N > 0", text).register()
)
""",
    )
    status, _, err = cli("gen", f"{directory}/ops.py", "--to", format, "-o", f"{directory}/out")
    assert status == 0, err
    paths = [path for path in Path(directory, "out").rglob("*") if path.is_file()]
    assert paths
    return {path.relative_to(directory): path.read_text("utf-8") for path in paths}


def read_texts(path):
    """Return the docs and defaults that opreg's readers find, without running generated Python."""
    specs = [] if path.suffix == ".py" else load_definitions(path).specs
    parts = [part for spec in specs for part in (spec, *spec.inputs, *spec.attrs, *spec.outputs)]
    return [getattr(part, key, None) for part in parts for key in ("doc", "default")]


@pytest.mark.parametrize("format", find_plugins("writers"))
def test_special_characters_do_not_change_generated_code(write, cli, format):
    special = generate_files(write, cli, format, SPECIAL_TEXT, "a")
    plain = generate_files(write, cli, format, PLAIN_TEXT, "b")
    assert special.keys() == plain.keys()
    for path, text in special.items():
        normalize = NORMALIZERS.get(path.suffix, str)
        assert normalize(text) == normalize(plain[path]), path
        for word in ("Start", "script", "error", "End"):
            assert text.count(word) == plain[path].count(word), path
        pairs = zip(read_texts("a" / path), read_texts("b" / path), strict=True)
        assert all(
            special_text == SPECIAL_TEXT
            for special_text, plain_text in pairs
            if plain_text == PLAIN_TEXT
        ), path


@pytest.mark.parametrize(
    ("suffix", "template"),
    [
        (".h", "/* %s */ int x;"),
        (".h", "// %s\nint x;"),
        (".h", 'auto x = "%s";'),
        (".td", "def A { code c = [{%s}]; }"),
        (".mlir", "// %s\nmodule {}"),
        (".md", "%s"),
    ],
)
def test_normalizer_detects_unescaped_text(suffix, template):
    assert NORMALIZERS[suffix](template % SPECIAL_TEXT) != NORMALIZERS[suffix](
        template % PLAIN_TEXT
    )
