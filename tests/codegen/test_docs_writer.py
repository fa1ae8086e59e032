import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import markdown
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from opreg.define.output import Output
from opreg.runtime.registry import load_all_installed_ops
from opreg_codegen.docs import markdown as escaping
from opreg_codegen.docs.writer import write as write_docs
from support import ROOT, load_definitions, make_op_yaml

RENDERERS = [
    MarkdownIt("commonmark").enable(["table", "strikethrough"]).render,
    markdown.Markdown(extensions=["extra", "admonition"]).convert,
]


class Page(HTMLParser):
    """Parsed HTML: its tags, its text and the cells of each row."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows, self._in_cell = [], "", [], False
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True
        if tag == "br":
            self.handle_data(" ")

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


def generate_pages(path):
    reading = load_definitions(path)
    output = Output(".", operator=reading.get_operator, dialects=reading.dialects)
    write_docs(reading.specs, output)
    return output.files


MARKUP_TOKENS = (
    "* _ ` ``` \\ | < > <b> </td> <!-- & &amp; [a](b) ![ ] # - + 1. --- === ~~ {: } {{ !!! : a"
)
markup_lists = st.lists(
    st.sampled_from([*MARKUP_TOKENS.split(), " ", "    ", "\n", "\n\n", "\u4e2d"]), min_size=1
)


@settings(max_examples=150)
@given(markup_lists.map("".join).filter(str.strip))
@example("1. a\n- b\n# c\n\n    d\n\n---\n\n[x]: y")
def test_both_markdown_renderers_show_text_literally(text):
    line = " ".join(text.split())
    for render in RENDERERS:
        page = Page(render(escaping.format_paragraphs(text)))
        assert (page.text.split(), set(page.tags) - {"br"}) == (text.split(), {"p"})
        page = Page(
            render(
                escaping.format_table(
                    "ab", [[escaping.format_cell(text), escaping.format_code(line)]]
                )
            )
        )
        assert [cell.split() for cell in page.rows[1]] == [text.split()] * 2
        page = Page(render(escaping.format_code_block([line], "text")))
        assert (page.text.strip(), page.tags) == (line, ["pre", "code"])


def test_op_page_has_complete_contract(write):
    write("kernels.py", "raise SystemExit('this must not run')")
    body = """
        doc: Scale weights. Then more.
        types: {T: [float16, float32]}
        inputs:
          w: {type: "(int8 | int4)[K, N]", formats: [ND, FRACTAL_NZ], doc: The weights.}
          scale: {type: "T[N]", optional: true}
        attrs:
          mode: {type: str, default: a, choices: [a, b], doc: How.}
          bits: {type: int, min: 2, max: 8}
        regions: {body: {doc: A subgraph.}}
        outputs: {y: "T[K, half]"}
        let: {half: N // 2}
        require: [{rule: N % 2 == 0, message: N is odd}]
        targets:
          big:
          small:
            rows: [{w: int8 FRACTAL_NZ, scale: float16, y: float16}]
            require: [K <= 64]
        reference: kernels:scale
        kernels: {npu: "kernels:on_npu"}
    """
    files = generate_pages(write("ops.yaml", make_op_yaml(body)))
    page = Page(RENDERERS[0](files["test/Op.md"]))
    for row in (
        ["w", "(int8 | int4)[K, N]", "", "The weights."],
        ["scale", "T[N]", "optional", ""],
        ["mode", "str", "'a'", "'a', 'b'", "How."],
        ["bits", "int", "required", "at least 2, at most 8", ""],
        ["body", "A subgraph."],
        ["N % 2 == 0", "N is odd"],
        ["w", "", "int8, int4", "ND, FRACTAL_NZ"],
        ["scale, y", "T", "float16, float32", "ND"],
        ["scale, y", "T", "float16", "ND"],
        ["int8 FRACTAL_NZ", "float16", "float16"],
        ["K <= 64"],
        ["numpy", "The reference kernels:scale"],
        ["npu", "The kernel kernels:on_npu"],
    ):
        assert row in page.rows
    assert re.search(r"(?s)half = N // 2\n-> y: \[K, half\].*On big.*On small", page.text)
    assert Page(RENDERERS[0](files["test/index.md"])).rows[1] == [
        "Op",
        "Scale weights.",
        "numpy, npu",
    ]


def test_kernel_registered_in_python_file_is_listed(write):
    source = """
        import opreg
        op = opreg.reg_op("test.Op").register()
        @op.kernel("npu")
        def on_npu(): ...
    """
    assert (
        "| `npu` | The kernel `on_npu` |" in generate_pages(write("ops.py", source))["test/Op.md"]
    )


def test_op_pages_link_to_dialect_declarations(write):
    text = """
        dialect: a
        doc: Tiles.
        enums: {Order: {doc: Which first., cases: {rows: 0, columns: {value: 4, doc: Down.}}}}
        attributes: {Tile: {parameters: {size: {type: int, min: 1}}}}
        types: {Token: {doc: Orders ops.}}
        interfaces: {Costed: {methods: {cost: {arguments: {chip: str}, returns: int}}}}
        ---
        dialect: b
        depends: [a]
        ops:
          Op:
            traits: pure
            inputs: {token: a.Token}
            attrs: {order: {type: a.Order, default: columns}}
            interfaces: {a.Costed: {cost: "costs:cost"}}
    """
    files = generate_pages(write("ops.yaml", text))
    index = Page(RENDERERS[0](files["a/index.md"]))
    for row in (["columns", "4", "Down."], ["size", "int", "required", "at least 1"]):
        assert row in index.rows
    assert re.search(r"(?s)Tiles.*Which first.*Orders ops.*cost\(chip: str\) -> int", index.text)
    assert ["order", "a.Order", "'columns'"] in Page(RENDERERS[0](files["b/Op.md"])).rows
    for name in ("Order", "Token", "Costed"):
        assert f"[`a.{name}`](../a/index.md#{name.lower()})" in files["b/Op.md"]
        assert f"### {name}\n" in files["a/index.md"]


def test_page_names_are_unique_ignoring_case(write):
    files = generate_pages(
        write("ops.yaml", "dialect: a\nops: {index: , Relu: , ReLU: , README: }")
    )
    assert len({name.lower() for name in files}) == 5
    for name, page in re.findall(r"\[(\w+)\]\((.*?)\)", files["a/index.md"]):
        assert files[f"a/{page}"].startswith(f"# a.{name}\n")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("zensical")
    directory = tmp_path_factory.mktemp("site")
    command = [sys.executable, ROOT / "tools/build_site.py", directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, (
        process.stdout + process.stderr
    )  # It checks every link and anchor.
    return directory / "html"


def test_site_search_index_has_manual_and_every_op(site):
    titles = {item["title"] for item in json.loads((site / "search.json").read_bytes())["items"]}
    assert titles >= {*load_all_installed_ops(), "Shape rules", "examples/moe_block.py"}
    for path in ROOT.glob("docs/*.md"):
        rows = Page(Path(site, path.stem, "index.html").read_text("utf-8")).rows
        assert not any("\\|" in cell for row in rows for cell in row)
