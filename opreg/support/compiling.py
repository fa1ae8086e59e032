"""Compiles generated source and registers it in linecache, for tracebacks and debuggers."""

import linecache
from typing import Any


def compile_source(source: str, title: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Execute `source` in `namespace`, and return `namespace`. `title` is the linecache key."""
    filename = f"<opreg {title}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace
