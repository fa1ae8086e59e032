"""Builds the manual, the API reference and the op reference as a static site.

    python tools/build_site.py [OUTPUT_DIRECTORY]

The site is written to OUTPUT_DIRECTORY/html. Each `add_*_pages` function adds Markdown to `pages`,
by path, and returns the navigation entries of those pages.
"""

import re
import shutil
import subprocess
import sys
from importlib import import_module
from inspect import ismodule
from pathlib import Path

import yaml

from opreg.extension import Output
from opreg.runtime.registry import dialect, load_all_installed_ops
from opreg.support.plugins import find_plugins
from opreg_codegen.docs import markdown, writer

ROOT = Path(__file__).resolve().parents[1]
PUBLIC_MODULES = [
    "opreg",
    "opreg.testing",
    "opreg.ir",
    "opreg.sharding",
    "opreg.backends.ffi",
    "opreg.extension",
    "opreg_ops.loops",
]
README_LINK = re.compile(r"\]\((?!http)(?=\w)")
SOURCE_LINK = re.compile(r"\]\(\.\./([\w./-]+?)/?\)")
MANUAL_ROW = re.compile(r"^\| \[(.+?)\]\(docs/([\w-]+\.md)\) \|", re.MULTILINE)
TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)
CODE_SPAN = re.compile(r"`[^`]*`")
LANGUAGES = {".py": "python", ".c": "c", ".cl": "c", ".h": "cpp", ".cpp": "cpp", ".td": "text"}
LANGUAGES |= {f".{name}": name for name in ("json", "md", "mlir", "toml", "yaml")}


def add_manual_pages(pages):
    """Add the README and docs/, in the order of the README's table."""
    readme = (ROOT / "README.md").read_text("utf-8")
    pages["index.md"] = README_LINK.sub("](../", readme).replace("](../docs/", "](")
    chapters = {path.name: path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md"))}
    pages |= chapters | {path.name: path.read_text("utf-8") for path in ROOT.glob("docs/*.svg")}
    for name, text in pages.items():
        pages[name] = TABLE_ROW.sub(lambda row: CODE_SPAN.sub(unescape_pipes, row[0]), text)
    titles = {page: title for title, page in MANUAL_ROW.findall(readme)}
    return [{title: page} for page, title in titles.items()] + sorted(chapters.keys() - titles)


def unescape_pipes(code_span):
    """Remove the backslash that GitHub requires before `|` in a table cell; Zensical prints it."""
    return code_span[0].replace("\\|", "|")


def add_source_pages(pages):
    """Add a page for each file or directory of the repository that the manual links to."""
    paths = sorted({path for text in pages.values() for path in SOURCE_LINK.findall(text)})
    pages |= {name: SOURCE_LINK.sub(r"](source/\1.md)", text) for name, text in pages.items()}
    pages |= {f"source/{path}.md": format_listing(path) for path in paths}
    return [{path.removeprefix("examples/"): f"source/{path}.md"} for path in paths]


def format_listing(path):
    root = ROOT / path
    parts = [f"# {markdown.format_inline(path)}"]
    for file in sorted(root.rglob("*")) if root.is_dir() else [root]:
        if file.suffix in LANGUAGES or file == root:
            parts += [f"## {markdown.format_inline(str(file.relative_to(root)))}"] * root.is_dir()
            lines = file.read_text("utf-8").splitlines()
            parts.append(markdown.format_code_block(lines, LANGUAGES.get(file.suffix, "text")))
    return "\n\n".join(parts)


def add_api_pages(pages):
    """Add a page for each public module, which mkdocstrings fills from the docstrings."""
    for module_name in PUBLIC_MODULES:
        module = import_module(module_name)
        names = [name for name in module.__all__ if not ismodule(getattr(module, name))]
        directives = [f"::: {module_name}.{name}" for name in sorted(names, key=str.lower)]
        parts = [f"# `{module_name}`", module.__doc__, *directives]
        pages[f"api/{module_name}.md"] = "\n\n".join(parts)
    return [{name: f"api/{name}.md"} for name in PUBLIC_MODULES]


def add_op_pages(pages):
    """Add the pages that `opreg gen --to docs` writes for the installed dialects."""
    output = Output(
        "reference", dialects={name: dialect(name) for name in find_plugins("dialects")}
    )
    writer.write([operator.spec for operator in load_all_installed_ops().values()], output)
    dialects = {}
    for name in sorted(output.files, key=lambda name: name.removesuffix(".md").lower()):
        path, (directory, _, page) = f"reference/{name}", name.partition("/")
        pages[path] = output.files[name]
        entries = dialects.setdefault(directory, [f"reference/{directory}/{writer.INDEX_PAGE}"])
        if page != writer.INDEX_PAGE:
            entries.append({page.removesuffix(".md"): path})
    return [{directory: entries} for directory, entries in dialects.items()]


def build_site(output_directory):
    pages = {"site.css": (ROOT / "tools/site.css").read_text("utf-8")}
    chapters, examples = add_manual_pages(pages), add_source_pages(pages)
    config = yaml.safe_load((ROOT / "tools/site.yml").read_text("utf-8"))
    config["nav"] = [
        {"Home": "index.md"},
        {"Manual": chapters},
        {"API reference": add_api_pages(pages)},
        {"Op reference": add_op_pages(pages)},
        {"Examples": examples},
    ]
    page_directory = output_directory / config["docs_dir"]
    config_path = output_directory / "site.yml"
    if config_path.exists():  # The pages are from an earlier build.
        shutil.rmtree(page_directory, ignore_errors=True)
    elif output_directory.exists() and any(output_directory.iterdir()):
        sys.exit(f"{output_directory} is not empty, and holds no earlier build")
    output_directory.mkdir(parents=True, exist_ok=True)
    config_path.write_text(yaml.safe_dump(config), "utf-8")
    for name, text in pages.items():
        (page_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (page_directory / name).write_text(text, "utf-8")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict", "-f", config_path]
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(build_site(Path(sys.argv[1] if sys.argv[1:] else ROOT / "build/site")))
