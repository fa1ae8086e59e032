"""Bounds on what opreg accepts. Each is far above real use; docs/limits.md lists them."""

from typing import Any

MAX_FILE_BYTES = 64 * 2**20
MAX_PROGRAM_BYTES = 512 * 2**20
MAX_NESTING = 64
MAX_ALIAS_NODES = 1_000_000
MAX_MACRO_TOKENS = 100_000
MAX_CPP_STEPS = 1_000_000
MAX_TABLEGEN_SECONDS = 20
MAX_NAME_LENGTH = 200
MAX_RULE_LENGTH = 2_000
MAX_LOOP_NESTING = 2
MAX_RULE_STEPS = 1_000_000
MAX_LIST_LENGTH = 4_096
MAX_TENSORS = 65_536
MAX_CONSTANT_ELEMENTS = 2**28
MAX_RANK = 64
MAX_RANKS = 4_096
MAX_CACHE_ENTRIES = 1_024
INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1


def remember(cache: dict[Any, Any], key: object, value: object) -> None:
    """Store in a bounded cache. Emptying it when full needs no lock and no upkeep on a hit."""
    if len(cache) >= MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
