"""Applies Ray's settings for the length of one session, and then restores the user's own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from gradwire.system.environ import temporary_environ


def _reload() -> None:
    """Makes this process's Ray read the environment again.

    Ray keeps the first authentication mode, token and network setting that it sees. With those of
    an embedded Ray, the process could not join the user's own cluster afterwards.
    """
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    # The mode is reloaded first: a Ray thread that wants a token and finds none ends the process.
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    constants: Any = ray_constants
    constants.ENABLE_RAY_CLUSTER = constants.env_bool(
        constants.ENABLE_RAY_CLUSTERS_ENV_VAR, not constants.IS_WINDOWS_OR_OSX
    )


@contextlib.contextmanager
def ray_settings(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for Ray, and puts back their earlier values on the way out."""
    try:
        with temporary_environ(variables):
            _reload()
            yield
    finally:
        _reload()
