"""The environment that keeps a local Ray instance private. It must be in place before `import ray`.

Left alone, Ray calls cloud-metadata addresses, reports usage and listens on every interface.
"""

import os
import secrets
import site
from collections.abc import Mapping
from pathlib import Path

PACKAGE_ROOT = Path(__file__).resolve().parents[2]

SINGLE_THREADED_LIBRARIES = {
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    # Only OpenMP's default. llama.cpp names its own team size, which this does not limit.
    "OMP_NUM_THREADS": "1",
}
_OPENMP_LIMITS = {"OMP_THREAD_LIMIT", "OMP_DYNAMIC"}


def make_private_home(folder: Path) -> Path:
    home = folder / "home"
    home.mkdir()
    # Ray probes for cloud metadata only when this file is missing.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return home


def local_environment(ambient: Mapping[str, str], home: Path) -> dict[str, str]:
    # The user's RAY_* variables describe some other cluster: its address, its token, its Redis, its job.
    inherited = {
        name: value
        for name, value in ambient.items()
        if not name.startswith("RAY_") and name not in _OPENMP_LIMITS
    }
    # Ray's processes run in another folder than ours.
    search_path = [
        os.path.abspath(entry) for entry in ambient.get("PYTHONPATH", "").split(os.pathsep) if entry
    ]
    return {
        **inherited,
        **SINGLE_THREADED_LIBRARIES,
        "HOME": str(home),
        # Packages from `pip install --user` are found through HOME otherwise.
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join([str(PACKAGE_ROOT), *search_path]),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # It answers SIGTERM with a stack dump.
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    }
