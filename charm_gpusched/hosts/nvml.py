"""Asks NVML about the host's GPUs. Nothing here initialises CUDA."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import psutil
import pynvml

from ..base.background import on_thread
from ..base.model.cluster import Gpu

# pynvml raises the second, which is no NVMLError, when the driver lacks a function's version.
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NVLINK_SCORE = 100
_AFFINITY_WORDS = 32
_LISTING_SECONDS = 150
"""The time limit for a listing. Without persistence mode, each card can take several seconds."""

_handles: dict[str, Any] = {}


class GpuListing(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    driver_fault: str | None = None
    """The driver's error, if a driver is installed and does not work."""


@functools.cache
def list_gpus(with_links: bool = False) -> GpuListing:
    """List every card, or its MIG slices. Call this before the functions that take a UUID.

    The links between cards take two queries for each pair, so one PE of a host asks for them.
    """
    listing = on_thread(lambda: _list_gpus(with_links))
    if wait([listing], _LISTING_SECONDS).done:
        return listing.result()
    return GpuListing(driver_fault=f"NVML has not answered in {_LISTING_SECONDS} s")


def _list_gpus(with_links: bool) -> GpuListing:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        return GpuListing()
    except _ERRORS as error:
        return GpuListing(driver_fault=str(error))
    gpus = [gpu for index in range(count) for gpu in _describe(index)]
    return GpuListing(tuple(_with_links(gpus) if with_links else gpus))


def fault(uuid: str) -> str | None:
    """Return NVML's error if the GPU is lost or needs a reset, and else None."""
    try:
        pynvml.nvmlDeviceGetMemoryInfo(_handles[uuid])
    except pynvml.NVMLError as error:
        if error.value in _FATAL:
            return f"NVML reports: {error}"
    return None


def free_memory(uuid: str) -> int | None:
    info = _ask(pynvml.nvmlDeviceGetMemoryInfo, _handles[uuid])
    return info and info.free  # type: ignore[no-any-return]


def utilization(uuid: str) -> int | None:
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, _handles[uuid])
    return rates and rates.gpu  # type: ignore[no-any-return]


def processes(uuid: str) -> dict[int, int | None] | None:
    """Return the bytes that each process holds, by pid. A container can hide them, or the list."""
    return _by_pid(_ask(pynvml.nvmlDeviceGetComputeRunningProcesses, _handles[uuid]))


def graphics_processes(uuid: str) -> dict[int, int | None] | None:
    """Return the same for the processes that render. Some of those compute as well."""
    return _by_pid(_ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, _handles[uuid]))


def drives_display(uuid: str) -> bool:
    return bool(_ask(pynvml.nvmlDeviceGetDisplayActive, _handles[uuid]))


def _by_pid(listed: list[Any] | None) -> dict[int, int | None] | None:
    return None if listed is None else {p.pid: p.usedGpuMemory or None for p in listed}


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Run a query. Return None if it fails, as not every GPU and driver supports each."""
    try:
        return query(*arguments)
    except _ERRORS:
        return None


def _describe(index: int) -> list[Gpu]:
    """Describe one card, or each of its MIG slices."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card = _identify(handle, index)
    except _ERRORS as error:
        return [Gpu(index, "", fault=str(error))]
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, handle)
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    words = _ask(pynvml.nvmlDeviceGetCpuAffinity, handle, _AFFINITY_WORDS) or ()
    prohibited = mode == pynvml.NVML_COMPUTEMODE_PROHIBITED
    card = replace(
        card,
        bus_id=pci.busId if pci else "",
        exclusive_process=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        near_cores=frozenset(
            64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1
        ),
        fault="its compute mode is Prohibited" if prohibited else fault(card.uuid),
    )
    mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if card.fault or not mig_mode or not mig_mode[0]:
        return [card]
    return list(_slices(card, handle)) or [replace(card, fault="MIG is on, but it has no slices")]


def _identify(handle: Any, index: int) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    _handles[uuid] = handle
    if info := _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        memory = info.total - info.reserved
    else:
        # An integrated GPU reports no memory, as it uses the host's.
        memory = (_ask(pynvml.nvmlDeviceGetMemoryInfo, handle) or psutil.virtual_memory()).total
    return Gpu(index, uuid, _ask(pynvml.nvmlDeviceGetName, handle) or "", memory)


def _slices(card: Gpu, card_handle: Any) -> Iterator[Gpu]:
    for slot in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card_handle) or 0):
        if handle := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card_handle, slot):
            instance = _ask(pynvml.nvmlDeviceGetGpuInstanceId, handle)
            compute = _ask(pynvml.nvmlDeviceGetComputeInstanceId, handle)
            yield replace(
                _identify(handle, card.index),
                bus_id=card.bus_id,
                near_cores=card.near_cores,
                slice=slot,
                aliases=(card.uuid, f"MIG-{card.uuid}/{instance}/{compute}"),
            )


def _with_links(gpus: list[Gpu]) -> list[Gpu]:
    links: dict[str, dict[str, int]] = {gpu.uuid: {} for gpu in gpus}
    cards = [gpu.uuid for gpu in gpus if not gpu.fault and gpu.slice is None]
    for one, other in combinations(cards, 2):
        links[one][other] = links[other][one] = _link_score(_handles[one], _handles[other])
    return [replace(gpu, links=links[gpu.uuid]) for gpu in gpus]


def _link_score(one: Any, other: Any) -> int:
    status = _ask(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if status == pynvml.NVML_P2P_STATUS_OK:
        return _NVLINK_SCORE
    distance = _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
    return 0 if distance is None else int(pynvml.NVML_TOPOLOGY_SYSTEM - distance)
