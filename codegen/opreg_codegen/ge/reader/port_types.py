"""Parses the type argument of a REG_OP port. GE never compiles it, so typos are common."""

import re
from collections.abc import Callable, Container

from opreg.model.dtypes import ALL_DTYPES, make_dtype_set
from opreg.support.messages import format_suggestion, truncate_repr
from opreg_codegen.cpp.lexer import Token, join_tokens
from opreg_codegen.ge.spellings import DTYPE_BY_TOKEN, DTYPE_SETS, repair_dtype

type WarnFunction = Callable[[int, str], None]
"""Takes a line and a message."""

_IGNORED_WORDS = {"ge", "TensorType", "DataType", "ListTensorType"}
_SET_NAME_BY_LOWER_CASE = {name.lower(): name for name in DTYPE_SETS}
_DTYPE = r"(?:(?:ge :: )?(?:DataType :: )?DT_\w+ )"
_LIST = rf"\{{ (?:{_DTYPE}(?:, |(?=\}})))+\}}"
_VALID_TYPE = re.compile(
    rf"(?:ge :: )?TensorType (?::: \w+ \( \)|\( {_LIST} \)|{_LIST}|\( {_DTYPE}\))"
)
"""Matches the tokens of a type that would compile, joined by spaces."""


def find_type_variable(tokens: list[Token], declared_names: Container[str]) -> str | None:
    """Return the type variable that `tokens` name, if they name one."""
    if len(tokens) != 1:
        return None
    name = tokens[0].text.strip('"')
    is_dtype = name.startswith("DT_") or repair_dtype(name) or name in DTYPE_SETS
    is_quoted_name = tokens[0].kind == "string" and name.isidentifier() and not is_dtype
    return name if name in declared_names or is_quoted_name else None


def parse_dtype_set(tokens: list[Token], line: int, warn: WarnFunction) -> list[str]:
    """Return the union of the dtypes and named sets in `tokens`, or all dtypes if it names none.

    Raises:
        ValueError: Every name in `tokens` is unknown.
    """
    dtypes: list[str] = []
    texts = [token.text for token in tokens]
    unknown_tokens: list[Token] = []
    for index, token in enumerate(tokens):
        if token.kind == "punctuation" or (word := token.text.strip('"')) in _IGNORED_WORDS:
            continue
        if word in DTYPE_BY_TOKEN:
            dtypes.append(DTYPE_BY_TOKEN[word])
        elif set_name := _find_set_name(word, is_called=texts[index + 1 : index + 2] == ["("]):
            dtypes += DTYPE_SETS[set_name]
            if set_name != word:
                warn(token.line, f"{word} is not a named set of GE; read as {set_name}")
        elif dtype := repair_dtype(word):
            dtypes.append(dtype)
            texts[index] = "DT_REPAIRED"
            warn(token.line, f"{word} is not a GE dtype; read as {dtype}")
        else:
            unknown_tokens.append(token._replace(text=word))
    for token in unknown_tokens:
        hint = format_suggestion(token.text, [*DTYPE_BY_TOKEN, *DTYPE_SETS, "TensorType"])
        if not dtypes:
            raise ValueError(f"unknown dtype {token.text}, and no other dtype is listed{hint}")
        warn(token.line, f"unknown dtype {token.text} is left out{hint}")
    if not dtypes:
        warn(line, "the type lists no dtype, so any is accepted")
        return list(ALL_DTYPES)
    result = list(make_dtype_set(dtypes))
    if not unknown_tokens and not _VALID_TYPE.fullmatch(" ".join(texts)):
        warn(
            line,
            f"{truncate_repr(join_tokens(tokens))} is not valid C++; read as {', '.join(result)}",
        )
    return result


def _find_set_name(word: str, is_called: bool) -> str | None:
    name = _SET_NAME_BY_LOWER_CASE.get(word.lower())
    # Without parentheses, FLOAT could also mean DT_FLOAT.
    return None if name == "FLOAT" and not is_called else name
