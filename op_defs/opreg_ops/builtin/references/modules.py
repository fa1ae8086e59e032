"""builtin.module."""

import opreg
from opreg_ops._common.verification import check_types, verify_one_region


def verify_module(node: opreg.Node) -> None:
    verify_one_region(node)
    check_types("the arguments of its region", node.regions[0].arguments, ())
