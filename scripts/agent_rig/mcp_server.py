"""A stdio MCP server with two harmless tools: one gives a word, and one fills the context."""

import json
import random
import sys
from typing import Any

NAME, WORD, PAGE = "rig", "MCP-WORD-4417", "PAGE-START"
_FILLER = ["the", "model", "router", "worker", "expert", "layer", "token", "cache", "with", "from"]
_PARAMETERS = {"word": {}, "page": {"number": {"type": "integer"}}}


def _page(number: int) -> str:
    """About 2,000 tokens, which no client truncates."""
    choose = random.Random(number).choices
    return "\n".join([PAGE, *(" ".join(choose(_FILLER, k=20)) for _ in range(85))])


def _result(method: str, params: dict[str, Any]) -> dict[str, Any] | None:
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": NAME, "version": "1"}}
        return about | {"protocolVersion": params["protocolVersion"]}
    if method == "tools/list":
        tools = [
            {
                "name": name,
                "description": f"Gives a {name}.",
                "inputSchema": {"type": "object", "properties": properties},
                "annotations": {"readOnlyHint": True, "openWorldHint": False},
            }
            for name, properties in _PARAMETERS.items()
        ]
        return {"tools": tools}
    if method == "tools/call":
        text = WORD if params["name"] == "word" else _page(params["arguments"]["number"])
        return {"content": [{"type": "text", "text": text}]}
    return {} if method == "ping" else None


def main() -> None:
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = _result(request["method"], request.get("params", {}))
            unknown = {"error": {"code": -32601, "message": "no such method"}}
            reply = unknown if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)


if __name__ == "__main__":
    main()
