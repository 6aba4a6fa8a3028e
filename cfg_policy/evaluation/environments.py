"""Turns what the user passes as an environment into Gymnasium environments."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from cfg_policy.errors import CfgPolicyError, require

EnvLike = str | Callable[..., Any] | gym.Env | VectorEnv
STEP_CAP = 1000
SUCCESS_KEYS = ("is_success", "success")


def load(name: str) -> Any:
    """The object that 'module:name' names."""
    module, _, attribute = name.partition(":")
    if not attribute or not hasattr(require(module), attribute):
        raise CfgPolicyError(
            f"Cannot find '{name}'. Write it as module:function, with a name in that module."
        )
    return getattr(require(module), attribute)


def env_factory(env: str | Callable[..., Any], kwargs: Mapping[str, Any], filmed: bool) -> Callable[[], Any]:
    """From a function, 'module:function', 'Id-v0', 'namespace/Id-v0' or 'module:Id-v0'."""
    if not isinstance(env, str):
        return partial(_make, env, kwargs, getattr(env, "__name__", str(env)))
    module, _, name = env.rpartition(":")
    if module and hasattr(require(module), name):
        return partial(_make, load(env), kwargs, env)
    if "/" in name and not any(known.startswith(name.split("/")[0] + "/") for known in gym.registry):
        require(name.split("/")[0])  # by convention, the package of that name registers the namespace
    make = partial(gym.make, name, disable_env_checker=True)
    if filmed and "render_mode" not in kwargs:
        with _make(make, kwargs, env) as probe:
            if "rgb_array" in probe.metadata.get("render_modes", ()):
                kwargs = {**kwargs, "render_mode": "rgb_array"}
    return partial(_make, make, kwargs, env)


def _make(make: Callable[..., Any], kwargs: Mapping[str, Any], name: str) -> Any:
    try:
        env = make(**kwargs)
    except (gym.error.Error, TypeError, ValueError, ImportError) as error:
        raise CfgPolicyError(f"Cannot make the environment {name}: {error}") from error
    if not hasattr(env, "step"):
        raise CfgPolicyError(f"{name} gave {type(env).__name__}, not an environment.")
    return env


def has_members(env: Any) -> bool:
    """Whether a vector environment is made of plain ones."""
    return isinstance(getattr(env, "unwrapped", env), gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)


def own_step_limit(env: Any) -> int | None:
    if isinstance(env, gym.Env) and env.has_wrapper_attr("_max_episode_steps"):
        return env.get_wrapper_attr("_max_episode_steps")
    spec = env.unwrapped.get_attr("spec")[0] if has_members(env) else getattr(env, "spec", None)
    return getattr(spec, "max_episode_steps", None)


def success_in(info: Mapping[str, Any]) -> bool | None:
    """Environments use either name; None means that this one did not say."""
    said = next((info[key] for key in SUCCESS_KEYS if key in info), None)
    return None if said is None else bool(said)
