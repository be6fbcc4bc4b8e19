"""Registers the pool with libraries that are optional, and so are imported only on demand."""

from ..base.errors import ConfigError


def register_joblib() -> None:
    """Add the joblib backend "charm_gpusched", for `joblib.parallel_config` and `Parallel`."""
    try:
        from joblib import parallel_config, register_parallel_backend  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            "register_joblib needs joblib 1.3 or later. Run `pip install --upgrade joblib`."
        ) from error
    from .joblib_backend import JoblibBackend

    register_parallel_backend("charm_gpusched", JoblibBackend)
