"""Reads the files in deploy/."""

import re
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parent.parent.parent / "deploy"


def metrics_in_deploy():
    files = DEPLOY / "monitoring/alerts.yaml", DEPLOY / "monitoring/grafana/dashboards/expertd.json"
    return {name for file in files for name in re.findall(r"expertd_\w+", file.read_text())}


def compose_services(variables):
    """Without compose itself, which a test holds this against where it is installed."""

    def fill(match):
        return variables.get(match[1]) or match[2]

    def filled(value):
        if isinstance(value, dict):
            return {key: filled(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return re.sub(r"\$\{(\w+):-([^}]*)\}", fill, value) if isinstance(value, str) else value

    return filled(yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"])
