"""The page at /, and its files. They hold nothing of the server's, and so need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter
from fastapi.responses import Response
from starlette.exceptions import HTTPException

_PREFIX = "/static/"
# A host's own table of types may not know that .js is a script, and a browser then refuses the module.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def is_page(path: str) -> bool:
    return path == "/" or path.startswith(_PREFIX)


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    contents = {
        file.name: (file.read_bytes(), kind)
        for file in (files("expertd.api") / "static").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    }

    @routes.api_route(_PREFIX + "{name}", methods=["GET", "HEAD"])
    async def static(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        content, kind = contents[name]
        return Response(content, headers=_HEADERS, media_type=kind)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await static("index.html")

    return routes
