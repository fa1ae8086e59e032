"""Matches names across naming conventions."""


def fold_name(name: str) -> str:
    """Return what the spellings of a name share, such as MatMulV3 and mat_mul_v3."""
    return name.replace("_", "").lower()
