"""/docs: the routes and their fields as one page, made from the OpenAPI document. It loads nothing else."""

import functools
import json
from collections.abc import Callable

import jinja2
from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from expertd.api.http.transport import Json

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src 'self'; frame-ancestors 'none'"
_LIMITS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "above {}",
    "minItems": "{} or more items",
    "maxItems": "up to {} items",
    "pattern": "matches {}",
    "default": "default {}",
}
_PAGE = """\
{%- macro kind(schema) -%}
  {%- if "$ref" in schema -%}
    {%- set name = schema["$ref"].rpartition("/")[2] -%}<a href="#{{ name }}">{{ name }}</a>
  {%- elif "anyOf" in schema -%}
    {%- for one in schema.anyOf if one.get("type") != "null" -%}
      {{ "" if loop.first else " or " }}{{ kind(one) }}
    {%- endfor -%}
  {%- elif "enum" in schema or "const" in schema -%}
    {%- for value in schema.get("enum") or [schema.const] -%}
      {{ "" if loop.first else ", " }}<code>{{ value }}</code>
    {%- endfor -%}
  {%- elif schema.get("items") -%}array of ({{ kind(schema["items"]) }})
  {%- else -%}{{ schema.get("type", "any") }}
  {%- endif -%}
{%- endmacro -%}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>expertd: HTTP API</title>
<link rel="icon" href="static/icon.svg">
<style>
  :root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
  body { max-width: 64rem; margin: auto; padding: 1rem; overflow-wrap: anywhere; }
  table { border-collapse: collapse; width: 100%; table-layout: fixed; }
  th, td { border-top: 1px solid #8886; padding: .3rem .5rem; text-align: left; vertical-align: top; }
</style>
<h1>expertd {{ info.version }}: HTTP API</h1>
<p>Bodies are JSON, sent with <code>Content-Type: application/json</code>, and <code>null</code> means unset.
A key goes in <code>Authorization: Bearer KEY</code>. <a href="openapi.json">openapi.json</a> has all this for
programs, and <a href="./">the page</a> has a chat.</p>
<h2>Routes</h2>
<table>
<tr><th>Route<th>Purpose<th>Body
{%- for path, methods in paths.items() %}{% for method, route in methods.items() %}
<tr><td><code>{{ method | upper }} {{ path }}</code><td>{{ route.get("description", route.summary) }}<td>
  {%- for body in route.get("requestBody", {}).get("content", {}).values() %}
  {{ kind(body.schema) }}
  {%- endfor %}
{%- endfor %}{% endfor %}
</table>
<h2>Bodies</h2>
{%- for name, schema in components.schemas.items() if "ValidationError" not in name %}
<h3 id="{{ name }}">{{ name }}</h3>
<table>
<tr><th>Field<th>Type<th>Notes
{%- for field, about in schema.get("properties", {}).items() %}
<tr><td><code>{{ field }}</code><td>{{ kind(about) }}
  <td>{{ notes(about, field in schema.get("required", ())) }}
{%- endfor %}
</table>
{%- endfor %}
</html>
"""


def reference_routes(document: Callable[[], Json]) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @functools.cache
    def page() -> str:
        return jinja2.Environment(autoescape=True).from_string(_PAGE).render(document(), notes=_notes)

    @routes.api_route("/docs", methods=["GET", "HEAD"])
    def docs() -> HTMLResponse:
        return HTMLResponse(page(), headers={"Content-Security-Policy": _POLICY})

    return routes


def _notes(schema: Json, required: bool) -> str:
    facts = {key: value for one in (*schema.get("anyOf", ()), schema) for key, value in one.items()}
    shown = [key for key in _LIMITS if isinstance(facts.get(key), str | int | float)]
    notes = [_LIMITS[key].format(json.dumps(facts[key]).removesuffix(".0")) for key in shown]
    return "; ".join(["required", *notes] if required else notes)
