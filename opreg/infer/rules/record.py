"""`Record`: the base class of the rule AST's nodes, a NamedTuple that is cheap to define.

`typing.NamedTuple` compiles a constructor for each class, and a dataclass several methods. For the
classes of this package that would add about 1% to the start-up of every program. A Record takes
positional arguments only, and has no defaults and no `_replace`.
"""

from operator import itemgetter
from typing import TYPE_CHECKING

__all__ = ["Record"]

if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class Record(tuple):
        def __init_subclass__(cls):
            cls.__match_args__ = tuple(cls.__annotations__)
            for index, name in enumerate(cls.__match_args__):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *fields):
            return tuple.__new__(cls, fields)

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            return f"{type(self).__name__}({', '.join(map(repr, self))})"
