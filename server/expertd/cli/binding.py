"""Makes a Typer command of a function that takes one config."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from expertd.config.option import Option, flag, options_of, variable
from expertd.config.toml_file import key_of, read_options
from expertd.config.values import LogFormat, LogLevel
from expertd.runtime import process


def as_command(main: Callable[[Any], None], *, takes_file: bool = False) -> Callable[..., None]:
    kind = get_type_hints(main)["config"]
    options = options_of(kind)
    defaults = {one.name: one.default for one in fields(kind)}

    def command(**given: Any) -> None:
        values = {
            name: _flattened(given[name]) if option.repeated else given[name]
            for name, (_, option) in options.items()
        }
        level, format = given.get("log_level", LogLevel.WARNING), given.get("log_format", LogFormat.TEXT)
        process.run(lambda: main(kind(**values)), level, format)

    parameters = [_parameter(name, *declared, defaults[name]) for name, declared in options.items()]
    if takes_file:
        parameters.append(_file_parameter(kind))
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    command.__name__, command.__doc__ = main.__name__, main.__doc__
    return command


def _parameter(name: str, kind: Any, option: Option, default: object) -> inspect.Parameter:
    settings: dict[str, Any] = {
        "help": option.help,
        "envvar": variable(name) if option.variable else None,
        "parser": option.parse and _reporting(option.parse),
        "metavar": option.metavar,
        "hidden": option.hidden,
        "show_default": not option.secret,  # a file may have given it
        **option.limits,
    }
    declared = (
        typer.Argument(**settings)
        if option.positional
        else typer.Option(flag(name), *option.old_flags, **settings)
    )
    if option.repeated or option.parse:
        kind = list[str] if option.repeated else str
    if default is MISSING:
        default = inspect.Parameter.empty
    elif option.repeated:
        default = None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declared]
    )


def _file_parameter(config: type) -> inspect.Parameter:
    """`--config` sets the defaults, so the command line and the environment both win over it."""

    def load(context: typer.Context, path: Path | None) -> None:
        if path is None:
            return
        try:
            context.default_map = given = read_options(path, config)
        except ValueError as error:
            context.fail(f"{path}: {error}")
        for parameter in (one for one in context.command.params if one.name in given):
            try:
                parameter.process_value(context, given[parameter.name])
            except typer.BadParameter as error:
                context.fail(f"{path}: {key_of(parameter.name)}: {error.message}")

    declared = typer.Option(
        flag("config"),
        help="A TOML file of these options. The command line and the environment win over it.",
        envvar=variable("config"),
        metavar="FILE",
        is_eager=True,
        callback=load,
    )
    return inspect.Parameter(
        "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[Path | None, declared]
    )


def _reporting(parse: Callable[[str], Any]) -> Callable[[Any], Any]:
    def parser(value: Any) -> Any:
        try:
            return parse(value) if isinstance(value, str) else value
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    return parser


def _flattened(uses: list[Any] | None) -> tuple[Any, ...]:
    """A use that parses to a list adds those of its values that are new."""
    values: list[Any] = []
    for use in uses or []:
        values = list(dict.fromkeys(values + use)) if isinstance(use, list) else [*values, use]
    return tuple(values)
