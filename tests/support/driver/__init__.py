"""A fake NVIDIA driver under the real pynvml: each test host has its own GPUs.

    driver.set(2)                                      # two plain GPUs on every host
    driver.set([FakeGpu(total=80 * GIB)], host="hostb")
    driver.update(0, host="hostb", error=GPU_IS_LOST)  # running programs see it at once
    driver.gpus("hostb")[0].uuid

Until the first `set`, programs find no driver library at all. `FAKE_GPU_CGROUP=1,3` in a
process's environment hides the other GPUs from it and renumbers those two, as a device cgroup
does. Test programs use `support.fake_cuda`.
"""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import NAMESPACE_DNS, uuid5

GIB = 2**30

# NVML's error codes.
NOT_SUPPORTED = 3
NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
GPU_IS_LOST = 15
VERSION_MISMATCH = 18

# Compute modes.
PROHIBITED = 2
EXCLUSIVE_PROCESS = 3

_SOURCES = {"libnvidia-ml.so.1": "nvml.c", "libcuda.so.1": "cuda.c"}


@dataclass(frozen=True)
class FakeSlice:
    """A MIG slice. `FakeDriver.set` fills in an empty `uuid`."""

    uuid: str = ""
    total: int = 5 * GIB
    used: int = 0
    processes: Mapping[int, int | None] = field(default_factory=dict)
    gpu_instance: int | None = None
    """By default the slice's position plus one."""
    compute_instance: int = 0


@dataclass(frozen=True)
class FakeGpu:
    """A card. `FakeDriver.set` fills in an empty `uuid`."""

    uuid: str = ""
    name: str = "Fake GPU"
    total: int = 16 * GIB
    reserved: int = 0
    used: int = 0
    """Memory in use besides that of `processes` and of `fake_cuda.allocate`."""
    processes: Mapping[int, int | None] = field(default_factory=dict)
    """Memory by pid, None for unknown. They are listed whether or not they exist."""
    graphics: int = 0
    """Memory that one graphics process, such as Xorg, holds."""
    display_active: bool = False
    utilization: int = 0
    compute_mode: int = 0
    cpus: Sequence[int] = ()
    """The nearby cores, below 64. With none, the query is not supported."""
    error: int = 0
    """The answer to every call about this card, such as GPU_IS_LOST or NO_PERMISSION."""
    delay: float = 0
    """Seconds that each query about this card takes."""
    memory_error: int = 0
    processes_error: int = 0
    slices: Sequence[FakeSlice] = ()
    """With any, MIG is on."""
    pci_switch: int = 0
    numa_node: int = 0
    nvlink_group: int = -1
    """Cards with the same number, from 0, are joined by NVLink."""


def build_libraries(directory: Path) -> None:
    for library, source in _SOURCES.items():
        flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{library}"]
        command = ["cc", *flags, "-o", directory / library, Path(__file__).with_name(source)]
        subprocess.run(command, check=True, timeout=120)


class FakeDriver:
    def __init__(self, directory: Path, libraries: Path, hosts: Sequence[str]):
        directory.mkdir()
        self.directory = directory
        self.environment = {"LD_LIBRARY_PATH": str(directory), "FAKE_GPU_DIRECTORY": str(directory)}
        self._libraries = libraries
        self._hosts = hosts
        self._gpus: dict[str, list[FakeGpu]] = {}

    def set(self, gpus: int | Sequence[FakeGpu], host: str | None = None, init_error: int = 0):
        """Give a host, or every host, these GPUs or that many plain ones."""
        cards = [FakeGpu()] * gpus if isinstance(gpus, int) else gpus
        for name in [host] if host else self._hosts:
            # Runs lock GPUs by UUID, so tests that run side by side must not share any.
            place = f"{self.directory}:{name}"
            self._gpus[name] = [_identified(gpu, f"{place}:{i}") for i, gpu in enumerate(cards)]
            lines = [("init", init_error), *(x for gpu in self._gpus[name] for x in _lines(gpu))]
            draft = self.directory / "draft"
            draft.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
            draft.rename(self.directory / f"{name}.gpus")
        for library in _SOURCES:
            if not (self.directory / library).exists():
                (self.directory / library).symlink_to(self._libraries / library)

    def has_delayed_a_query(self) -> bool:
        return (self.directory / "delayed").exists()

    def gpus(self, host: str | None = None) -> list[FakeGpu]:
        """The GPUs of a host, by default the first, with their UUIDs."""
        return list(self._gpus[host or self._hosts[0]])

    def update(self, index: int, host: str | None = None, **changes):
        """Change fields of one GPU of a host, by default the first."""
        gpus = self.gpus(host)
        gpus[index] = replace(gpus[index], **changes)
        self.set(gpus, host or self._hosts[0])


def _identified(gpu: FakeGpu, place: str) -> FakeGpu:
    slices = [
        replace(
            piece,
            uuid=piece.uuid or f"MIG-{uuid5(NAMESPACE_DNS, f'{place}:{i}')}",
            gpu_instance=i + 1 if piece.gpu_instance is None else piece.gpu_instance,
        )
        for i, piece in enumerate(gpu.slices)
    ]
    return replace(gpu, uuid=gpu.uuid or f"GPU-{uuid5(NAMESPACE_DNS, place)}", slices=slices)


def _lines(gpu: FakeGpu) -> Iterator[tuple]:
    """A card in the format that state.h reads."""
    yield "gpu", gpu.uuid, gpu.total, gpu.reserved, gpu.used, -1, -1
    errors = gpu.error, gpu.memory_error, gpu.processes_error
    place = sum(1 << cpu for cpu in gpu.cpus), gpu.pci_switch, gpu.numa_node, gpu.nvlink_group
    yield "traits", *errors, gpu.utilization, gpu.compute_mode, *place, gpu.name
    yield "graphics", gpu.graphics, int(gpu.display_active)
    yield "delay", int(1000 * gpu.delay)
    yield from _process_lines(gpu.processes)
    for piece in gpu.slices:
        instance = piece.gpu_instance, piece.compute_instance
        yield "slice", piece.uuid, piece.total, 0, piece.used, *instance
        yield from _process_lines(piece.processes)


def _process_lines(processes: Mapping[int, int | None]) -> list[tuple]:
    return [("process", pid, -1 if size is None else size) for pid, size in processes.items()]
