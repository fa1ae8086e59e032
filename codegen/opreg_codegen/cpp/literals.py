"""Converts the text of C++ literals to values."""

import codecs
import re
from functools import lru_cache

from opreg.support.messages import truncate_repr
from opreg_codegen.cpp.arithmetic import UNSIGNED_TYPES, Float32, Int64

_INTEGER = re.compile(r"(0x[\da-f]{1,16}|0b[01]{1,64}|\d{1,22})([ul]*)")
_UNKNOWN_ESCAPE = re.compile(r"\\[^\\'\"abfnrtvx0-7\n]")


@lru_cache(maxsize=1024)
def parse_number(text: str) -> float:
    """Return the value of a numeric literal, with the type that C++ gives it."""
    normalized = text.replace("'", "").lower()
    try:
        if not (match := _INTEGER.fullmatch(normalized)):
            float_type = Float32 if normalized.endswith("f") else float
            return float_type(normalized.removesuffix("f").removesuffix("l"))
        digits, suffix = match.groups()
        value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    except ValueError:
        raise ValueError(f"{truncate_repr(text)} is not a number") from None
    bits = 64 if "l" in suffix or value >= 2**32 else 32
    is_unsigned = "u" in suffix or (digits[0] == "0" and value >= 2 ** (bits - 1))
    if is_unsigned:
        return UNSIGNED_TYPES[bits](value)
    return Int64(value) if (bits == 64 or value >= 2**31) and value < 2**63 else value


def parse_string(text: str) -> bytes:
    """Return the bytes of a plain or raw string literal, given with its quotes."""
    if text[0] == "R":
        return text[text.index("(") + 1 : text.rfind(")")].encode()
    if "\ufffd" in text or ("\\" in text and _UNKNOWN_ESCAPE.search(text.replace("\\\\", ""))):
        raise ValueError(f"the string {truncate_repr(text)} has an unknown escape, or is not UTF-8")
    content = text[1:-1].encode()
    return codecs.decode(content, "unicode_escape").encode("latin-1") if "\\" in text else content
