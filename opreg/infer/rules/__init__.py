"""The rule language: its typed AST, and the code that builds, analyses and compiles it.

`program.build_program` turns all rules of an op into a `nodes.Program`. Every consumer (the Python
and C++ emitters, the static analysis, the case search) reads that tree, never the rules' text.
"""
