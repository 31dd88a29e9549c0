"""The settings file of a planned cluster: the user's own settings, with what the plan rests on."""

from typing import Any

import yaml

from cluster.planning.blueprint import Blueprint
from cluster.planning.profile import Profile
from cluster.settings.config_file import FORMAT_VERSION
from cluster.settings.schema import Settings
from router.scaling.size import Size
from workers.settings import Role

_SECRETS = {"api_keys", "admin_key"}


def has_secrets(settings: Settings) -> bool:
    return any(getattr(settings.gateway, name) for name in _SECRETS)


def settings_file(settings: Settings, profile: Profile, blueprint: Blueprint, size: Size) -> str:
    tree: dict[str, Any] = {"version": int(FORMAT_VERSION), "model": profile.model}
    tree |= settings.model_dump(mode="json", exclude_unset=True, exclude={"gateway": _SECRETS})
    defaults = {
        "engine.kv_type": "f16",
        "engine.deterministic": False,
        "prefill.gpu_layers": 0,
        "decode.gpu_layers": 0,
    }
    keys = {key: value for key, value in profile.conditions().items() if value != defaults.get(key)}
    for role in Role:
        keys[f"{role}.replicas"] = size.of(role)
        keys[f"{role}.kv_tokens"] = blueprint.pools[role].settings.kv_tokens
    keys["router.disaggregate"] = blueprint.router_for(size).disaggregate.value
    for bound, widest in (("min_workers", min), ("max_workers", max)):
        if workers := getattr(settings.autoscale, bound):
            keys[f"autoscale.{bound}"] = widest(workers, size.total)
    for key, value in keys.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    note = "# gateway.api_keys and gateway.admin_key are not copied here. Set them again.\n"
    text = yaml.safe_dump({key: value for key, value in tree.items() if value != {}}, sort_keys=False)
    return text + (note if has_secrets(settings) else "")
