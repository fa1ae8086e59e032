"""Helpers for writers that emit C++."""

import math

from opreg.model.limits import INT64_MIN

CPP_KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int
    long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast requires return short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename
    union unsigned using virtual void volatile wchar_t while xor xor_eq""".split()  # noqa: SIM905
)
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}


def format_number(number: float) -> str:
    """Return a C++ constant expression for a bool, an int or a float."""
    if isinstance(number, float) and not math.isfinite(number):
        return "NAN" if math.isnan(number) else "-INFINITY" if number < 0 else "INFINITY"
    if isinstance(number, int) and number == INT64_MIN:  # Its magnitude is not a valid literal.
        return "INT64_MIN"
    return repr(number).lower()


def format_string_literal(content: str | bytes) -> str:
    """Return a C++ string literal for `content`.

    Unprintable bytes use octal escapes, whose fixed length keeps the next character out of them.
    """
    errors = "surrogateescape" if isinstance(content, bytes) else "replace"
    text = content.decode(errors=errors) if isinstance(content, bytes) else content

    def escape_character(character: str) -> str:
        if character in _ESCAPES:
            return _ESCAPES[character]
        if character.isprintable() and character != "\ufffd":
            return character
        return "".join(f"\\{byte:03o}" for byte in character.encode(errors=errors))

    escaped = "".join(map(escape_character, text)).replace("??", "?\\077")  # Avoids trigraphs.
    return f'"{escaped}"'
