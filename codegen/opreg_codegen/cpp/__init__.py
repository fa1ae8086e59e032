"""A front end and interpreter for the subset of C++ in which ops are defined.

Source text passes through `lexer`, `preprocessor` (with `translation_unit` for `#include`),
`parser` and `evaluator`. Readers that only need tokens use `cursor`, and those that only need a
constant use `constants`. The package knows the standard library and no vendor's headers: a reader
describes those with an `Environment`.

Nothing is compiled or run. Code outside the subset raises `CppError`, so no result is a guess.
"""
