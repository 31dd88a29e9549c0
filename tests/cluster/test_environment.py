import os

from cluster.runtime.environment import PACKAGE_ROOT, local_environment, make_private_home


def test_nothing_ambient_can_steer_or_expose_a_local_ray(tmp_path):
    ambient = {
        "RAY_ADDRESS": "elsewhere",
        "RAY_REDIS_ADDRESS": "elsewhere",
        "RAY_AUTH_MODE": "disabled",
        "RAY_USAGE_STATS_ENABLED": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "OMP_THREAD_LIMIT": "1",
        "PYTHONPATH": "relative",
        "LANG": "C",
    }
    variables = local_environment(ambient, make_private_home(tmp_path))
    assert [name for name, value in ambient.items() if variables.get(name) == value] == ["LANG"]
    assert variables["PYTHONPATH"].split(os.pathsep) == [str(PACKAGE_ROOT), os.path.abspath("relative")]
    assert os.listdir(variables["HOME"]) == ["ray_bootstrap_config.yaml"]
