"""Parses and formats the comments of a TVM header."""

import re

from opreg_codegen.cpp.lexer import DEFAULT_LEXER

OPS_COMMENT_PREFIX = "// opreg: "
"""Starts a line that lists a struct's ops, if its name and type key do not imply them."""

# Compilers warn of the characters that change the direction of text.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class CommentIndex:
    """The comments of a file by line, as preprocessing discards them."""

    def __init__(self, text: str) -> None:
        self.include_lines: set[int] = set()
        self._leading_comments: dict[int, list[str]] = {}
        self._trailing_comments: dict[int, str] = {}
        pending: list[str] = []
        pending_end_line = code_line = 0
        for token in DEFAULT_LEXER.iter_tokens(text):
            if token.line > pending_end_line + 1:
                pending = []
            if token.kind != "comment":
                if token.kind == "directive" and re.match(r"#\s*include", token.text):
                    self.include_lines.add(token.line)
                self._leading_comments.setdefault(token.line, pending)
                pending, code_line = [], token.line
            elif token.line == code_line:
                self._trailing_comments[token.line] = token.text
            else:
                pending.append(token.text)
                pending_end_line = token.line + token.text.count("\n")

    def get_doc(self, line: int) -> str:
        """Return the text of the Doxygen comment for the declaration on `line`."""
        leading = self._leading_comments.get(line, ())
        comments = [comment for comment in leading if re.match(r"/\*[*!]|//[/!]", comment)]
        if re.match(r"/(?:\*[*!]|/[/!])<", trailing := self._trailing_comments.get(line, "")):
            comments = [trailing]
        comment = (
            comments[-1] if comments and comments[-1].startswith("/*") else "\n".join(comments)
        )
        return "" if re.search(r"(?<!\\)[\\@]file\b", comment) else _parse_doc_comment(comment)

    def get_op_names(self, line: int) -> list[str]:
        """Return the qualified names that `// opreg:` comments list for the struct on `line`."""
        return [
            name.strip()
            for comment in self._leading_comments.get(line, ())
            if comment.startswith(OPS_COMMENT_PREFIX)
            for name in comment.removeprefix(OPS_COMMENT_PREFIX).split(",")
        ]


def format_doc_comment(doc: str) -> str:
    """Return a Doxygen comment, escaping text that would end it or form a Doxygen command."""
    escaped = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)|(?=[\\@<])", r"\\", doc)
    lines = f"\\brief {_CONTROL_CHARACTER.sub(' ', escaped)}".split("\n")
    if len(lines) == 1:
        return f"/*! {lines[0]} */"
    return "\n".join(["/*!", *(f" * {line}".rstrip() for line in lines), " */"])


def _parse_doc_comment(comment: str) -> str:
    if comment.startswith("/*"):
        text = re.sub(r"(?m)^[ \t]*\*(?: |$)", "", comment[3:].removesuffix("*/"))
    else:
        text = re.sub(r"(?m)^//[!/]<? ?", "", comment)
    return re.sub(r"\\([\\@<>&#$%/*?])", r"\1", re.sub(r"^<?\s*[\\@]brief\b", "", text)).strip()
