"""The built-in dialects, one package each.

A package has `_dialect.yaml` for its declarations and, for each op family, FAMILY.yaml,
references/FAMILY.py and torch_kernels/FAMILY.py. `make generate` writes its `__init__.py` and
`_generated/FAMILY.py`, which is imported when one of the family's ops is first used.
"""
