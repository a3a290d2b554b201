"""How a config's field is an option: on the command line, in the environment, and on its way to a child."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeVar, get_args, get_type_hints

C = TypeVar("C")


@dataclass(frozen=True)
class Option:
    """Annotates a field. `max_queue` is then `--max-queue`, and EXPERTD_MAX_QUEUE in the environment."""

    help: str
    parse: Callable[[str], Any] | None = None  # if the field's type is not enough
    metavar: str | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)  # Typer's, such as `min` and `exists`
    repeated: bool = False  # its value is a sequence; so may be what `parse` gives for one use
    positional: bool = False
    variable: bool = True  # whether the environment may give it
    secret: bool = False  # a child gets it in the environment, since any user can read a command line
    hidden: bool = False
    old_flags: tuple[str, ...] = ()


def internal(*old_flags: str) -> Option:
    """An option by which the supervisor tells a child something."""
    return Option("", variable=False, hidden=True, old_flags=old_flags)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"EXPERTD_{name.upper()}"


def options_of(config: type) -> dict[str, tuple[Any, Option]]:
    """Each field's type and option: its own, and then those of its bases in the order that it names them."""
    hints = get_type_hints(config, include_extras=True)
    names = (name for one in config.__mro__ for name in vars(one).get("__annotations__", ()))
    options = {name: (get_args(hints[name])[0], get_args(hints[name])[1]) for name in names}
    # An argument that repeats has to follow the others.
    return dict(sorted(options.items(), key=lambda item: item[1][1].positional and item[1][1].repeated))


def derive(kind: type[C], parent: object, **own: object) -> C:
    """Makes a config that has every option it shares with `parent`, unless `own` gives another value."""
    shared = {name: getattr(parent, name) for name in options_of(kind).keys() & vars(parent).keys()}
    return kind(**shared | own)


def command_line(config: object) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment from which a child process parses an equal config."""
    flags, positional, environment = [], [], {}
    for name, (_, option) in options_of(type(config)).items():
        value = getattr(config, name)
        if value is None or value is False:
            continue
        if option.secret:
            environment[variable(name)] = value
        elif option.positional:
            positional.append(as_text(value))
        elif value is True:
            flags.append(flag(name))
        else:
            flags += [f"{flag(name)}={as_text(one)}" for one in (value if option.repeated else [value])]
    return [*flags, "--", *positional] if positional else flags, environment


def as_text(value: object) -> str:
    return f"{Decimal(repr(value)):f}" if isinstance(value, float) else str(value)  # never with an exponent
