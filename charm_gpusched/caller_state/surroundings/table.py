"""Lists the settings of a process and its libraries, each with how to read and write it.

A runner takes these from its caller, and puts them back after each task. Reading must be quick,
and must import nothing and leave the GPU alone.
"""

import functools
import os
import re
import resource
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from ...base.processes import environment

Values = dict[str, dict[str, Any]]
"""Settings by library and name. A dict or list among them changes entry by entry."""
_UNREADABLE = AttributeError, TypeError, RuntimeError
"""What a setting raises if this version lacks it, or PyTorch has replaced it by a later one."""
_OF_PRECISION = re.compile("dtype|prec|tf32|fp16|autocast|x64")
"""Matches the names of the settings that decide how exactly a library computes."""

_last_umask = 0o077


class Setting(NamedTuple):
    """Reads and writes one setting, given its library's module."""

    name: str
    read: Callable[[Any], Any]
    """It may return the library's own dict, which is copied only where it is kept."""
    write: Callable[[Any, Any], object]
    travels: bool = True
    """False for what belongs to each process, and is only put back."""


def _attribute(path: str) -> Setting:
    def write(module: Any, value: object) -> None:
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, module), name, value)

    return Setting(path, attrgetter(path), write)


def _functions(getter: str, setter: str, *key: object, travels: bool = True) -> Setting:
    get, put = attrgetter(getter), attrgetter(setter)
    name = f"{getter}({', '.join(map(repr, key))})"
    read = (lambda m: get(m)(*key)) if "." in getter else methodcaller(getter, *key)
    return Setting(name, read, lambda m, new: put(m)(*key, new), travels)


def _options(
    read: Callable[[Any], dict[str, Any]], put: Callable[[Any, str, Any], object], *own: str
) -> Setting:
    """Describe a library's dict of options, apart from those that are each process's `own`."""

    def read_shared(module: Any) -> dict[str, Any]:
        options = read(module)
        for name in own:
            options.pop(name, None)
        return options

    def write(module: Any, wanted: dict[str, Any]) -> None:
        for name, value in read_shared(module).items():
            if wanted.get(name, value) is not value and wanted[name] != value:
                put(module, name, wanted[name])

    return Setting("options", read_shared, write)


def _set_directory(_: object, directory: str | None) -> None:
    try:
        os.chdir(directory or "")
    except OSError:
        if environment.directory():  # Otherwise it was deleted under the task, which need not mind.
            raise


def _read_umask(os: Any) -> int:
    """Return the process's umask."""
    # Python reads it only by setting it. With the last known value, other threads see no change.
    umask: int = os.umask(_last_umask)
    if umask != _last_umask:
        _set_umask(os, umask)
    return umask


def _set_umask(os: Any, umask: int) -> None:
    global _last_umask
    os.umask(_last_umask := umask)


def _set_variables(os: Any, wanted: dict[bytes, bytes]) -> None:
    for name in {name for name, _ in wanted.items() ^ os.environ._data.items()}:
        if name in wanted:
            os.environb[name] = wanted[name]
        else:
            del os.environb[name]


def _streams(sys: Any) -> tuple[Any, ...]:
    out, err = sys.stdout, sys.stderr
    return sys.stdin, out, err, getattr(out, "closed", False), getattr(err, "closed", False)


def _set_streams(sys: Any, wanted: tuple[Any, ...]) -> None:
    sys.stdin, sys.stdout, sys.stderr, *_ = wanted
    if _streams(sys) != wanted:
        raise ValueError("a stream has been closed")


def _set_filters(warnings: Any, wanted: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters += wanted


_decimal_fields = attrgetter("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


def _torch_device(_: object) -> str | None:
    """Return the default device's type. `get_default_device` would start CUDA to find its index."""
    device = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
    return device and device.type


def _flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if type(value) is dict:
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


_TORCH_BACKENDS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"),
    *("mkldnn.enabled", "mkldnn.deterministic", "cuda.matmul.allow_fp16_accumulation"),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    # Each of these follows those before it, unless it is set itself.
    *("fp32_precision", "cudnn.fp32_precision", "cudnn.conv.fp32_precision"),
    *("cudnn.rnn.fp32_precision", "cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision"),
)
# Which devices JAX uses is for the pool to say.
_JAX_DEVICES = "platforms", "platform_name", "default_device", "cuda_visible_devices"

TABLE: dict[str, list[Setting]] = {
    "os": [
        Setting("getcwd()", lambda _: environment.directory(), _set_directory),
        # `_data` is private, but `os.environ` would decode every variable for longer than a task.
        Setting("environ", lambda os: os.environ._data, _set_variables),
        Setting("umask", _read_umask, _set_umask),
        _functions("sched_getaffinity", "sched_setaffinity", 0, travels=False),
        _functions("getpriority", "setpriority", os.PRIO_PROCESS, 0, travels=False),
    ],
    "sys": [
        Setting("path", lambda sys: list(sys.path), lambda sys, new: setattr(sys, "path", [*new])),
        Setting("argv", lambda sys: (*sys.argv,), lambda sys, new: setattr(sys, "argv", [*new])),
        Setting("stdout or sys.stderr", _streams, _set_streams, travels=False),
        _functions("getrecursionlimit", "setrecursionlimit"),
    ],
    "resource": [
        _functions("getrlimit", "setrlimit", limit, travels=False)
        for limit in (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_FSIZE)
    ],
    "signal": [
        Setting(
            "alarm",
            lambda _: signal.getitimer(signal.ITIMER_REAL)[0] > 0,
            lambda *_: signal.alarm(0),
            travels=False,
        )
    ],
    # The variable TZ has been written by then.
    "time": [Setting("tzset()", lambda m: (m.timezone, m.tzname), lambda m, _: m.tzset())],
    "csv": [_functions("field_size_limit", "field_size_limit")],
    "warnings": [Setting("filters", lambda warnings: list(warnings.filters), _set_filters)],
    "decimal": [
        Setting(
            "getcontext()",
            lambda m: (*_decimal_fields(now := m.getcontext()), [], now.traps.copy()),
            lambda m, new: m.setcontext(m.Context(*new)),
        )
    ],
    # Without the caller's key, a Manager refuses the proxies that it has given out.
    "multiprocessing.managers": [
        Setting(
            "authkey",
            lambda m: bytes(m.process.current_process().authkey),
            lambda m, key: setattr(m.process.current_process(), "authkey", key),
        )
    ],
    "numpy": [
        Setting("geterr()", lambda np: np.geterr(), lambda np, new: np.seterr(**new)),
        _functions("geterrcall", "seterrcall"),
        Setting(
            "printing", lambda np: np.get_printoptions(), lambda np, new: np.set_printoptions(**new)
        ),
    ],
    "torch": [
        _functions("get_default_dtype", "set_default_dtype"),
        Setting("get_default_device()", _torch_device, lambda m, new: m.set_default_device(new)),
        _functions("is_grad_enabled", "set_grad_enabled"),
        _functions("is_anomaly_enabled", "set_anomaly_enabled"),
        Setting(
            "use_deterministic_algorithms",
            lambda m: m.get_deterministic_debug_mode(),
            lambda m, mode: m.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
        ),
        _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
        *(_attribute(f"backends.{path}") for path in _TORCH_BACKENDS),
        *(
            _functions(f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp")
            for kernel in ("flash", "mem_efficient", "math", "cudnn")
        ),
        *(_functions("is_autocast_enabled", "set_autocast_enabled", on) for on in ("cuda", "cpu")),
        *(_functions("get_autocast_dtype", "set_autocast_dtype", on) for on in ("cuda", "cpu")),
        _functions("get_num_threads", "set_num_threads", travels=False),
    ],
    "jax": [
        _options(
            lambda jax: dict(jax.config.values),
            lambda jax, *option: jax.config.update(*option),
            *(f"jax_{name}" for name in _JAX_DEVICES),
        )
    ],
    "sklearn": [
        _options(lambda m: m.get_config(), lambda m, name, new: m.set_config(**{name: new}))
    ],
    "pandas": [
        _options(lambda m: _flattened(m.options.d), lambda m, *option: m.set_option(*option))
    ],
    "matplotlib": [
        _options(
            lambda m: dict(dict.items(m.rcParams)),  # Its own methods would choose a backend.
            lambda m, name, new: m.rcParams.update({name: new}),
            *("backend", "interactive"),
        )
    ],
    "mpmath": [_attribute("mp.prec")],
    "PIL.Image": [_attribute("MAX_IMAGE_PIXELS")],
    "PIL.ImageFile": [_attribute("LOAD_TRUNCATED_IMAGES")],
}
TRAVELLING = {
    library: own for library, rows in TABLE.items() if (own := [r for r in rows if r.travels])
}


def read(table: Mapping[str, Iterable[Setting]] = TABLE) -> Values:
    """Return the settings of the libraries that are imported."""
    values: Values = {}
    for library, settings in table.items():
        if module := sys.modules.get(library):
            values[library] = found = {}
            for name, read_one, _, _ in settings:
                try:
                    value = read_one(module)
                    found[name] = value.copy() if type(value) is dict else value
                except _UNREADABLE:
                    pass
    return values


def precisions() -> dict[str, Any]:
    """Return the settings that decide how exactly the imported libraries compute."""
    values = _flattened(read({library: TABLE[library] for library in ("torch", "jax", "mpmath")}))
    return {name: value for name, value in values.items() if _OF_PRECISION.search(name)}


class RememberedSettings:
    """Holds some settings' values, and tells whether they have changed faster than `read` would."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._rows = [
            (setting.read, module, values[library][setting.name])
            for library in values
            if (module := sys.modules.get(library))
            for setting in TABLE[library]
            if setting.name in values[library]
        ]

    def is_current(self) -> bool:
        try:
            for read_one, module, value in self._rows:
                if read_one(module) != value:
                    return False
        except _UNREADABLE:
            return False
        return True


def write(wanted: Values) -> str | None:
    """Change the settings that differ. Return the name of one that cannot be, and why."""
    failure = None
    for library in filter(sys.modules.get, wanted):
        for setting in TABLE[library]:
            if setting.name in wanted[library]:
                value, now = wanted[library][setting.name], read({library: [setting]})[library]
                try:
                    if now != {setting.name: value}:
                        setting.write(sys.modules[library], value)
                except Exception as error:
                    failure = f"{library}.{setting.name} ({error})"
    return failure


def with_change(value: Any, before: Any, after: Any) -> Any:
    """Return `value` with the change that led from `before` to `after`."""
    if before is after or before == after:
        return value
    if type(value) is type(before) is type(after) is dict:
        kept = {key: each for key, each in value.items() if key in after or key not in before}
        for key, new in after.items():
            if key not in before or (key not in value and before[key] != new):
                kept[key] = new
            elif key in value:
                kept[key] = with_change(value[key], before[key], new)
        return kept
    if type(value) is type(before) is type(after) is list:
        others = [entry for entry in value if entry not in before and entry not in after]
        return others + [entry for entry in after if entry in value or entry not in before]
    return after
