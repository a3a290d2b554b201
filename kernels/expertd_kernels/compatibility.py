"""Keeps released names working after a rename."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

C = TypeVar("C", bound=type[Any])


def renamed_fields(**new_names: str) -> Callable[[C], C]:
    """Each old name of a dataclass's field still reads it, and is still taken as a keyword.

    `fields` and `asdict` list the new names alone.
    """

    def decorate(cls: C) -> C:
        initialize = cls.__init__

        @functools.wraps(initialize)
        def accept_old_names(self: object, *values: object, **named: object) -> None:
            # An old keyword wins, since `dataclasses.replace` also passes each field by its new name.
            named |= {new: named.pop(old) for old, new in new_names.items() if old in named}
            initialize(self, *values, **named)

        cls.__init__ = accept_old_names
        for old, new in new_names.items():
            setattr(cls, old, property(attrgetter(new)))
        return cls

    return decorate
