"""The public interface as facts, and what a later interface breaks of an earlier one.

A fact is a name and its properties. "A > b" names a part of A, such as an option of a command.
To record a release, run `python -m tests.interface.describe FILE` in a checkout of it.
"""

import contextlib
import dis
import enum
import importlib
import inspect
import json
import pkgutil
import re
import sys
import tempfile
import typing
from pathlib import Path

import typer.main
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import expertd_protos
from expertd.cli import app

MODULES = ["expertd_client", "expertd_kernels", "expertd_kernels.cpu", "expertd_kernels.triton"]
SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__next__", "__anext__"}
UNLISTED_PATHS = ["/", "/static/icon.svg", "/static/main.js", "/static/page.css", "/docs", "/openapi.json"]
REQUIRED = {"required": True}


def breaks(recorded, today):
    """A sentence for each difference that is not an addition."""
    for name, properties in recorded.items():
        if name not in today:
            yield f"{name} is gone"
            continue
        for key, old in properties.items():
            new = today[name].get(key, "absent")
            grew = isinstance(old, list) and isinstance(new, list) and set(old) <= set(new)
            if new != old and not grew and key != "required":
                yield f"{name}: {key} was {old!r}, and is now {new!r}"
    for name, properties in today.items():
        owner, _, part = name.rpartition(" > ")
        if (required := properties.get("required")) and owner in recorded:
            # A required option lists its flags, since any one of them will do.
            spellings = required if isinstance(required, list) else [part]
            if not any("required" in recorded.get(f"{owner} > {one}", {}) for one in spellings):
                yield f"{name} is newly required"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"expertd {name}", {}
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        for position, argument in enumerate(arguments):
            yield f"expertd {name} > argument {position}", _usage(argument)
        for option in (one for one in command.params if one.param_type_name == "option"):
            # Of a hidden option only the name is public.
            facts = {} if option.hidden else _usage(option) | {"switch": bool(option.is_flag)}
            flags = option.opts + option.secondary_opts
            for flag in flags:
                yield f"expertd {name} > {flag}", facts | ({"required": flags} if option.required else {})


def _usage(parameter):
    variables, choices = parameter.envvar or [], parameter.type_descriptor.choices
    default = parameter.default() if callable(parameter.default) else parameter.default
    return {
        "env": [variables] if isinstance(variables, str) else list(variables),
        "repeats": parameter.multiple or parameter.nargs == -1,
        "choices": list(map(_text, choices)) if choices else None,
        "min": _text(parameter.min),
        "max": _text(parameter.max),
    } | (REQUIRED if parameter.required else {"default": _text(default)})


def _text(value):
    """A value as a user would type it, or None if leaving the option out says the same."""
    if value is None or value is False:
        return None
    if type(value) in (list, tuple):
        return ",".join(map(_text, value)) or None
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value.value if isinstance(value, enum.Enum) else value)


def routes(http):
    document = http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            # A client never sees the name of a path parameter.
            route = f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            yield route, {}
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from _fields(route, [body["schema"]], document["components"]["schemas"])
    for path in UNLISTED_PATHS:
        for method in ("GET", "HEAD"):
            if (response := http.request(method, path)).is_success:
                yield f"{method} {path}", {"type": response.headers["Content-Type"].partition(";")[0]}


def _fields(owner, schemas, named):
    objects = [one for one in _variants(schemas, named) if "properties" in one]
    for field in {field for one in objects for field in one["properties"]}:
        forms = [one["properties"][field] for one in objects if field in one["properties"]]
        facts = dict(REQUIRED) if all(field in one.get("required", ()) for one in objects) else {}
        if isinstance(default := forms[0].get("default"), str | int | float):
            facts["default"] = default
        if choices := {choice for one in _variants(forms, named) for choice in _choices(one)}:
            facts["choices"] = sorted(choices)
        yield f"{owner} > {field}", facts
        yield from _fields(f"{owner} > {field}", forms, named)


def _choices(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _variants(schemas, named):
    """The schemas that lie behind references, unions and arrays."""
    for schema in schemas:
        if "$ref" in schema:
            yield from _variants([named[schema["$ref"].rpartition("/")[2]]], named)
        elif "items" in schema:
            yield from _variants([schema["items"]], named)
        else:
            yield schema
            yield from _variants(schema.get("anyOf", []) + schema.get("oneOf", []), named)


def metrics(http):
    # The counter of requests has no series, and so shows no labels, until a POST has ended.
    http.post("/tokenize", json={"prompt": "a"}).raise_for_status()
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            yield sample.name, {"type": family.type, "labels": sorted(sample.labels)}


def exports():
    public = {name: importlib.import_module(name).__all__ for name in MODULES}
    for module, names in (public | {"expertd_kernels.reference": ["ReferenceKernels"]}).items():
        for name in names:
            value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            if inspect.isclass(value) and _is_ours(value):
                yield from _class(path, value)
            elif inspect.isfunction(value):
                yield from signature(path, value)
            else:
                yield path, {"value": _text(value)} if isinstance(value, int | str | tuple) else {}


def _is_ours(kind):
    return kind.__module__.startswith("expertd_")


def _class(path, kind):
    ours = list(filter(_is_ours, kind.__mro__))
    # The bases of an error decide which `except` clauses catch it.
    yield path, {"bases": [base.__name__ for base in ours[1:]]} if issubclass(kind, Exception) else {}
    if typing.is_typeddict(kind):
        for key in kind.__annotations__:
            yield f"{path} > {key}", REQUIRED if key in kind.__required_keys__ else {}
        return
    if not issubclass(kind, enum.Enum) and typing.Protocol not in kind.__bases__:
        # An error that inherits Exception's constructor has no signature.
        with contextlib.suppress(ValueError):
            yield from signature(path, kind)
    for name in {name for base in ours for name in _attributes(base)} - {"model_config"}:
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        member = getattr(kind, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield from signature(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}", {"value": member.value} if isinstance(member, enum.Enum) else {}


def _attributes(kind):
    """The names that a class defines or declares, and those that its constructor assigns."""
    yield from vars(kind)
    yield from inspect.get_annotations(kind)
    if inspect.isfunction(constructor := vars(kind).get("__init__")):
        steps = dis.get_instructions(inspect.unwrap(constructor))
        yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def signature(path, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    yield f"{path}()", {"async": inspect.iscoroutinefunction(function)}
    for position, one in enumerate(parameters):
        if one.kind is one.VAR_POSITIONAL:
            yield f"{path}() > *", {}
        elif one.kind is one.VAR_KEYWORD:
            # `Unpack` of a TypedDict is the only place that lists these keywords.
            unpacked = filter(typing.is_typeddict, typing.get_args(one.annotation))
            yield f"{path}() > **", {"keywords": [key for keys in unpacked for key in keys.__annotations__]}
        else:
            facts = {} if one.kind is one.KEYWORD_ONLY else {"position": position}
            if one.default is one.empty:
                facts |= REQUIRED
            elif one.default is None or isinstance(one.default, str | int | float):
                facts["default"] = one.default
            yield f"{path}() > {position if one.kind is one.POSITIONAL_ONLY else one.name}", facts


def protos():
    for module in pkgutil.iter_modules(expertd_protos.__path__, "expertd_protos."):
        if not module.name.endswith("_pb2"):
            continue
        file = importlib.import_module(module.name).DESCRIPTOR
        yield from _types(file.message_types_by_name.values(), file.enum_types_by_name.values())
        for service in file.services_by_name.values():
            yield service.full_name, {}
            for method in service.methods:
                takes = "stream " * method.client_streaming + method.input_type.full_name
                returns = "stream " * method.server_streaming + method.output_type.full_name
                yield f"{service.full_name} > {method.name}", {"takes": takes, "returns": returns}


def _types(messages, enums):
    for kind in enums:
        yield kind.full_name, {}
        for value in kind.values:
            yield f"{kind.full_name} > {value.name}", {"number": value.number}
    for message in messages:
        yield message.full_name, {}
        for field in message.fields:
            named = field.message_type or field.enum_type
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            label = "repeated" if field.is_repeated else "optional" if field.has_presence else "implicit"
            facts = {"number": field.number, "type": named.full_name if named else scalar, "label": label}
            # An optional field has a oneof of its own, whose name begins with an underscore.
            if (oneof := field.containing_oneof) and not oneof.name.startswith("_"):
                facts["label"] = f"oneof {oneof.name}"
            yield f"{message.full_name} > {field.name}", facts
        yield from _types(message.nested_types, message.enum_types)


def interface(http):
    """Every group of facts. The server behind `http` must have --expert-metrics."""
    groups = {
        "commands": commands(),
        "routes": routes(http),
        "metrics": metrics(http),
        "exports": exports(),
        "protos": protos(),
    }
    return {group: dict(facts) for group, facts in groups.items()}


def record(file):
    from tests.support import models
    from tests.support.servers import Server

    with tempfile.TemporaryDirectory() as folder:
        model = models.save_scripted(Path(folder))
        with Server(model, "--threads=1", "--expert-metrics") as server:
            groups = interface(server.ready().http)
    blocks = []
    for group, facts in groups.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(facts[name])}" for name in sorted(facts))
        blocks.append(f'"{group}": {{\n{lines}\n}}')
    Path(file).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
