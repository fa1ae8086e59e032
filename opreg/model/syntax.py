"""Parses expression text to a Python syntax tree, within the limits of length and nesting."""

import ast
import re
from functools import lru_cache

from opreg.model.limits import MAX_NESTING, MAX_RULE_LENGTH
from opreg.support.messages import truncate_repr

# Python's parser warns about "1if" and invalid escapes, and treats "#" as the start of a comment.
_FORBIDDEN_TOKEN = re.compile(r"""\\|\#(?=[^'"]*$)|\b\d+(?=and|else|for|i[fns]|not|or)""")


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> ast.expr:
    """Parse `text` without evaluating it. The tree is cached: do not modify it."""
    if len(text) > MAX_RULE_LENGTH:
        raise ValueError(f"the rule has {len(text)} characters; the limit is {MAX_RULE_LENGTH}")
    try:
        if token := _FORBIDDEN_TOKEN.search(text):
            raise SyntaxError(f"unexpected {token[0]!r}")
        tree = ast.parse(text.strip().replace("\n", " "), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        reason = getattr(error, "msg", None) or str(error) or "it is nested too deeply"
        raise ValueError(f"cannot read {truncate_repr(text)}: {reason}") from None
    if len(text) > MAX_NESTING and _measure_depth(tree) > MAX_NESTING:
        raise ValueError(f"{truncate_repr(text)} is nested more than {MAX_NESTING} deep")
    return tree


def _measure_depth(tree: ast.AST) -> int:
    depth, level = 0, [tree]
    while level:
        depth += 1
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return depth
