"""Formatting helpers for error messages."""

from collections.abc import Iterable

_MAX_LISTED_CANDIDATES = 20
_MAX_REPR_LENGTH = 80


def format_suggestion(name: object, candidates: Iterable[str]) -> str:
    """Return "; did you mean 'x'?" for the candidate closest to `name`, or "" if none is close."""
    import difflib  # Deferred for start-up time: only error paths need it.

    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(str(name)[:100].lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[matches[0]]!r}?" if matches else ""


def format_unknown_name(kind: str, name: object, candidates: Iterable[str]) -> str:
    """Return "unknown KIND 'name'", with the closest candidate or, if there are few, with all."""
    names = list(candidates)
    hint = format_suggestion(name, names)
    if not hint and 0 < len(names) <= _MAX_LISTED_CANDIDATES:
        hint = f"; expected {join_words(names)}"
    return f"unknown {kind} {truncate_repr(name)}{hint}"


def join_words(items: Iterable[object], conjunction: str = "or") -> str:
    """Join `items` as "a, b or c"."""
    *leading, last = [str(item) for item in items] or ["nothing"]
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_count(count: int, noun: str) -> str:
    """Return "1 op" or "2 ops"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def truncate_repr(value: object) -> str:
    """Return `repr(value)` on one line of at most 80 characters."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    text = " ".join(repr(value).split())
    return text if len(text) <= _MAX_REPR_LENGTH else f"{text[: _MAX_REPR_LENGTH - 3]}..."
