"""The shipped dashboard and alert rules."""

import json
from pathlib import Path

import yaml

_FILES = Path(__file__).resolve().parents[1] / "helm" / "baton" / "files"
RULES_PATH = _FILES / "alerts.yaml"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES_PATH.read_text())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((_FILES / "dashboard.json").read_text())
PANEL_QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
