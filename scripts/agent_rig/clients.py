"""How each agent is set up and started, and what it calls its tools. docs/agents.md has the same set-up."""

import json
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from agent_rig import codex_compact, mcp_server

MODEL, KEY, OUTPUT_TOKENS = "local", "made-up-key", 8192
TEXT_FILE, IMAGE_FILE = "notes.txt", "square.png"
_MCP_COMMAND = [sys.executable, mcp_server.__file__]


@dataclass
class Agent(ABC):
    package: ClassVar[str]
    version: ClassVar[str]
    mcp_prefix: ClassVar[str]
    deferral: ClassVar[dict[str, str]] = {}  # variables that make the model search for an MCP tool first
    compact_command: ClassVar[list[str]] = []  # for an agent that does not compact after a refusal by itself

    home: Path
    work: Path

    @abstractmethod
    def calls(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """The calls of the agent's own tools, by cue."""

    @abstractmethod
    def configure(self, url: str, context: int) -> dict[str, str]:
        """Writes the agent's settings into its home, and returns its variables."""

    @abstractmethod
    def command(self, prompt: str, *, resume: bool = False) -> list[str]:
        """Runs one turn, of a new session or of the last."""

    def _write(self, name: str, text: str) -> None:
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)


class Codex(Agent):
    package, version, mcp_prefix = "@openai/codex", "0.177.3", f"mcp__{mcp_server.NAME}__"
    compact_command: ClassVar[list[str]] = [sys.executable, codex_compact.__file__]

    def calls(self) -> dict[str, tuple[str, dict[str, Any]]]:
        return {
            "file": ("exec_command", {"cmd": f"cat {TEXT_FILE}", "login": False}),
            "image": ("view_image", {"path": str(self.work / IMAGE_FILE)}),
        }

    def configure(self, url: str, context: int) -> dict[str, str]:
        settings = {
            "model": MODEL,
            "model_provider": "expertd",
            "model_context_window": context,
            "model_auto_compact_token_limit": context * 3 // 4,
            "model_providers.expertd.name": "expertd",
            "model_providers.expertd.base_url": f"{url}/v1",
            "model_providers.expertd.env_key": "EXPERTD_API_KEY",
            "model_providers.expertd.wire_api": "responses",
            "sandbox_mode": "read-only",
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "feedback.enabled": False,
            "features.plugins": False,
            f"mcp_servers.{mcp_server.NAME}.command": _MCP_COMMAND[0],
            f"mcp_servers.{mcp_server.NAME}.args": _MCP_COMMAND[1:],
            f"mcp_servers.{mcp_server.NAME}.required": True,
        }
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
        self._write(".codex/config.toml", "".join(lines))
        return {"EXPERTD_API_KEY": KEY}

    def command(self, prompt: str, *, resume: bool = False) -> list[str]:
        session = ["resume", "--last"] if resume else []
        return ["codex", "exec", "--strict-config", "--skip-git-repo-check", *session, prompt]


class ClaudeCode(Agent):
    package, version, mcp_prefix = "@anthropic-ai/claude-code", "2.1.358", f"mcp__{mcp_server.NAME}__"
    deferral: ClassVar[dict[str, str]] = {"ENABLE_TOOL_SEARCH": "true"}

    def calls(self) -> dict[str, tuple[str, dict[str, Any]]]:
        files = {"file": TEXT_FILE, "image": IMAGE_FILE}
        reads = {cue: ("Read", {"file_path": str(self.work / name)}) for cue, name in files.items()}
        return reads | {"search": ("ToolSearch", {"query": f"select:{self.mcp_prefix}word"})}

    def configure(self, url: str, context: int) -> dict[str, str]:
        server = {"command": _MCP_COMMAND[0], "args": _MCP_COMMAND[1:]}
        self._write("mcp.json", json.dumps({"mcpServers": {mcp_server.NAME: server}}))
        return {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": MODEL,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(OUTPUT_TOKENS),
            "ENABLE_TOOL_SEARCH": "false",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
        }

    def command(self, prompt: str, *, resume: bool = False) -> list[str]:
        allowed = ["--permission-mode=dontAsk", f"--allowedTools=mcp__{mcp_server.NAME}"]
        session = ["--continue"] if resume else []
        return ["claude", "--print", prompt, f"--mcp-config={self.home / 'mcp.json'}", *allowed, *session]


class Opencode(Agent):
    package, version, mcp_prefix = "opencode-ai", "1.19.5", f"{mcp_server.NAME}_"

    def calls(self) -> dict[str, tuple[str, dict[str, Any]]]:
        files = {"file": TEXT_FILE, "image": IMAGE_FILE}
        return {cue: ("read", {"filePath": str(self.work / name)}) for cue, name in files.items()}

    def configure(self, url: str, context: int) -> dict[str, str]:
        model = {
            "limit": {"context": context, "output": OUTPUT_TOKENS},
            # Without this, opencode keeps the image back, and the server's handling goes untested.
            "modalities": {"input": ["text", "image"], "output": ["text"]},
        }
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": "{env:EXPERTD_API_KEY}"},
            "models": {MODEL: model},
        }
        settings = {
            "model": f"expertd/{MODEL}",
            "provider": {"expertd": provider},
            "enabled_providers": ["expertd"],
            "autoupdate": False,
            "share": "disabled",
            "mcp": {mcp_server.NAME: {"type": "local", "command": _MCP_COMMAND}},
        }
        self._write(".config/opencode/opencode.json", json.dumps(settings))
        switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        offline = {f"OPENCODE_DISABLE_{name}": "1" for name in switches} | {"npm_config_offline": "true"}
        return offline | {"EXPERTD_API_KEY": KEY}

    def command(self, prompt: str, *, resume: bool = False) -> list[str]:
        return ["opencode", "run", "--pure", *(["--continue"] if resume else []), prompt]


AGENTS: dict[str, type[Agent]] = {"codex": Codex, "claude": ClaudeCode, "opencode": Opencode}
