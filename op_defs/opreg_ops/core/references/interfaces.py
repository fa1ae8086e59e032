"""Constant implementations of the core interfaces' predicates."""

import opreg


def return_true(node: opreg.Node) -> bool:
    return True


def return_false(node: opreg.Node) -> bool:
    return False
