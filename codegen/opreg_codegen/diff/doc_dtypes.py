"""Detection of nonexistent dtypes in an op's docs."""

import difflib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from opreg.model.attrs import Attr
from opreg.model.dtypes import DTYPES, find_dtype
from opreg.model.spec import OpSpec, Port
from opreg.support.errors import Location
from opreg_codegen.diff.difference import Difference
from opreg_codegen.diff.locations import read_lines

_WORD_WITH_DIGITS = re.compile(r"\b[A-Za-z_]{2,12}\d\w{0,12}", re.ASCII)
_STEM = re.compile(r"(?:hi|b)?float|q?u?int|complex")
_DTYPE_SYNTAX = re.compile(rf"(?:{_STEM.pattern})_?\d+(?:_?e\d+m\d+\w*)?")
# Dtype families and common abbreviations, which are not reported.
_INFORMAL = re.compile(
    r"(?:float|fp)[468](?:_e\d+m\d+)?|(?:bf|fp)\d+|hif(?:loat|p)?[48]|u?int\d+_t|\w+\d+s"
)


@lru_cache(maxsize=4096)
def _suggest_dtype(word: str) -> str | None:
    """Return the nearest dtype if `word` is a misspelled dtype, or else None."""
    name = word.lower().removeprefix("dt_").rstrip("_")
    if find_dtype(name) or find_dtype(name.replace("fp", "float")) or _INFORMAL.fullmatch(name):
        return None
    has_dtype_syntax = _DTYPE_SYNTAX.fullmatch(name)
    nearest = difflib.get_close_matches(name, DTYPES, 1, 0.5 if has_dtype_syntax else 0.74)
    if not nearest or has_dtype_syntax:
        return next(iter(nearest), None)
    # Otherwise the digits must match and the letters nearly so: "input8" is not "int8".
    pattern = re.compile(r"(\D+)(\d.*)")
    actual, expected = pattern.fullmatch(name), pattern.fullmatch(nearest[0])
    is_typo = (
        actual
        and expected
        and actual[2] == expected[2]
        and abs(len(actual[1]) - len(expected[1])) < 2
    )
    return nearest[0] if is_typo and not name.startswith(("input", "point", "init")) else None


def find_misspelled_dtypes(spec: OpSpec) -> Iterator[Difference]:
    """Yield a finding for each misspelled dtype in the docs of `spec`."""
    items: list[Port | Attr] = [*spec.inputs, *spec.outputs, *spec.attrs]
    text = getattr(spec.location, "comment", "") or " ".join([spec.doc, *(i.doc for i in items)])
    names = {item.name.lower() for item in items}
    for word in dict.fromkeys(_WORD_WITH_DIGITS.findall(text)):
        if word.lower() not in names and (suggestion := _suggest_dtype(word)):
            message = f"the doc names {word}, which is no dtype; did you mean {suggestion!r}?"
            location = _locate_word(spec, word)
            yield Difference(
                spec.name, "doc_dtype", "doc", word, word, suggestion, message, location, None
            )


def compare_doc_dtypes(
    pairs: Iterable[tuple[OpSpec, OpSpec]], are_versions: bool
) -> list[Difference]:
    """Return the unknown dtypes that the docs of only one side of a pair name.

    Between two versions, only those that the new version introduces count.
    """
    differences: dict[Difference, None] = {}
    for left, right in pairs:
        for spec, other in [(right, left)] if are_versions else [(left, right), (right, left)]:
            if findings := list(find_misspelled_dtypes(spec)):
                shared_words = {finding.item for finding in find_misspelled_dtypes(other)}
                differences |= dict.fromkeys(f for f in findings if f.item not in shared_words)
    return list(differences)


def _locate_word(spec: OpSpec, word: str) -> Location:
    """Return the first line with `word` in the comment above the op, or else from the op on."""
    file, line = spec.location[:2]
    comment = getattr(spec.location, "comment", "")
    lines, pattern = read_lines(file), re.compile(rf"\b{word}\b", re.ASCII)
    line_numbers = [number for number, text in enumerate(lines, 1) if pattern.search(text)]
    if comment:
        count = sum(bool(pattern.search(text)) for text in comment.split("\n"))
        line_numbers = [number for number in line_numbers if number <= line][-count:]
    else:
        line_numbers = [number for number in line_numbers if number >= line]
    return Location(file, line_numbers[0] if line_numbers else line)
