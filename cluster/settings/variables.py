"""Reads settings from `BATON_*` variables."""

import os
import re
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

from pydantic_settings import EnvSettingsSource

from cluster.settings.assignment import Assignment, check_key, mapping_of
from cluster.settings.schema import MAPPINGS, Settings

_PREFIX = "BATON_"
_NOT_SETTINGS = {
    f"{_PREFIX}{name}" for name in ("CACHE_DIR", "TRACES", "KUBERAY_CRDS", "URL", "API_KEY", "ADMIN_KEY")
}
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT)(_\w+)?=|PORT_\d+_(TCP|UDP)\w*=|PORT=(tcp|udp)://)")
"""Kubernetes gives every pod such variables for a Service named `baton`, BATON_PORT among them."""


def variable_name(key: str) -> str:
    return _PREFIX + key.upper().replace(".", "__")


def read_variables() -> Iterator[Assignment]:
    names = sorted(
        name
        for name, value in os.environ.items()
        if name.startswith(_PREFIX)
        and name not in _NOT_SETTINGS
        and not _SERVICE_LINK.match(f"{name}={value}")
    )
    keys = {name: name.removeprefix(_PREFIX).lower().replace("__", ".") for name in names}
    for key in keys.values():
        # pydantic-settings passes over the variables that it does not know.
        check_key(key, "The environment", variable_name)
    values: Any = EnvSettingsSource(Settings)()
    for name, key in keys.items():
        if mapping := mapping_of(key):
            # Ray tells `fast` from `FAST`, and pydantic-settings does not.
            yield Assignment(f"{mapping}.{name[len(variable_name(mapping)) + 2 :]}", os.environ[name], name)
        elif key in MAPPINGS:
            yield Assignment(key, os.environ[name], name)
        else:
            yield Assignment(key, reduce(getitem, key.split("."), values), name)
