"""Every private interface of Ray that pmt uses. pyproject.toml allows only tested versions."""

from ray._common.utils import get_system_memory
from ray._private import ray_constants, services, state, utils, worker
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

__all__ = ["get_system_memory"]

psutil = services.psutil  # Ray brings its own copy
services_logger = services.logger
free_resources = state.available_resources_per_node
system_config = state.state.get_system_config


def usable_cpus() -> float:
    return utils.get_num_cpus(override_docker_cpu_warning=True)


def started_here() -> bool:
    """Whether this program started the Ray that it is connected to."""
    return worker.global_worker.node.is_head()


def session_folder() -> str:
    return worker.global_worker.node.get_session_dir_path()


def raylet_pid() -> int:
    return worker.global_worker.node.all_processes["raylet"][0].process.pid


def reload_settings() -> None:
    """Keep this process on loopback, and make Ray read the auth mode and token that it caches."""
    ray_constants.ENABLE_RAY_CLUSTER = False
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    AuthenticationTokenLoader.instance().has_token()  # which caches it again
