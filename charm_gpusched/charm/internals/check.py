"""Checks, before a program starts, that Charm4py has every private part that this folder uses."""

import ctypes
import pkgutil

import charm4py

from ...base.errors import ConfigError
from . import libcharm

PYTHON_PARTS = {
    "charm4py:charm": """
        CkGroupSend _createInternalChares _myPe _numPes buildMainchare entry_func
        handleGeneralError interactive lib.CkGroupSend packMsg registerMainModule started
        threadMgr._resumeThread threadMgr.pauseThread
    """,
    "charm4py.chare:": "Chare.__flush_wait_queues__",
    "charm4py.entry_method:": "greenlet",
    "charm4py.pool:Pool": "Task map map_async submit submit_async",
    "charm4py.threads:": "Future.waitReady LocalFuture",
}
LIBRARY_SYMBOLS = """
    CcdCallBacks CcdCallFnAfter CcdCallOnConditionKeep CmiError CmiFree CmiMachineProgressImpl
    CmiNumberHandler CmiPrintf CmiSize CmiSyncSendFn CsdScheduler _Cmi_mype
    _Z16CldSwitchHandlerPci _Z8LrtsExiti _Z8QdCreatei _Z9QdProcessi
"""


def require_supported_charm4py() -> None:
    """Raise ConfigError if a part is missing, rather than crash on it in mid-run."""
    if missing := _missing_python_parts() + _missing_symbols():
        version = getattr(charm4py, "charm4py_version", "unknown")
        raise ConfigError(
            f"The installed Charm4py (version {version}) lacks {', '.join(missing)}, which "
            "charm_gpusched needs. Install a supported release: "
            "pip install --force-reinstall 'charm4py>=1.1,<1.2'"
        )


def _missing_python_parts() -> list[str]:
    missing = []
    for owner, names in PYTHON_PARTS.items():
        for name in names.split():
            path = owner + name if owner.endswith(":") else f"{owner}.{name}"
            try:
                pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                missing.append(path.replace(":", "."))
    return missing


def _missing_symbols() -> list[str]:
    try:
        library = ctypes.PyDLL(libcharm.PATH)
    except OSError:
        return [libcharm.PATH]
    return [f"{name} in Charm++" for name in LIBRARY_SYMBOLS.split() if not hasattr(library, name)]
