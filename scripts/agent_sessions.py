"""Runs real coding agents against `expertd serve`, with a tiny model that is rigged to call their tools.

It needs Linux, npm, unshare and ip. Only the installation uses the network: the agents and the server run in
a network namespace that has nothing but loopback. Logs and requests stay in .tools/agents/runs.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from agent_rig.clients import AGENTS

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools/agents"
MODULES = TOOLS / "node_modules"


def install(names: list[str]) -> None:
    for agent in (AGENTS[name] for name in names):
        manifest = MODULES / agent.package / "package.json"
        if not manifest.exists() or json.loads(manifest.read_text())["version"] != agent.version:
            options = [f"--prefix={TOOLS}", "--save-exact", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *options, f"{agent.package}@{agent.version}"], check=True)


def run_isolated(names: list[str]) -> bool:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("agent-sessions: the namespace has an interface besides loopback, so nothing was run")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    from agent_rig import sessions  # it imports torch

    corpus = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("server/**/*.py")])
    passed = True
    for name in names:
        agent = AGENTS[name]
        print(f"{agent.package} {agent.version}", flush=True)
        for check in sessions.run(agent, MODULES / ".bin", TOOLS / "runs" / name, corpus):
            print(f"  {check.name:<25}{'ok' if check.passed else 'FAILED':<8}{check.detail}", flush=True)
            passed &= check.passed
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", help=f"any of {', '.join(AGENTS)}; all by default")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.agents) - AGENTS.keys():
        parser.error(f"there is no agent {unknown.pop()}")
    names = options.agents or list(AGENTS)
    if options.isolated:
        sys.exit(0 if run_isolated(names) else 1)
    if missing := [tool for tool in ("node", "npm", "unshare", "ip") if not shutil.which(tool)]:
        sys.exit(f"agent-sessions: it needs {', '.join(missing)}")
    install(names)
    os.execvp(
        "unshare", ["unshare", "--map-root-user", "--net", sys.executable, __file__, "--isolated", *names]
    )


if __name__ == "__main__":
    main()
