/* As much of libnvidia-ml.so.1 as the real pynvml needs to answer our questions. */
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>

#include "state.h"

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE };
enum { MIG_SLOTS = 7 };

typedef uintptr_t Handle;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; long long memory; int gpu_instance, compute_instance; } Process;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, ids[2]; char id[32]; } Pci;

static _Atomic int init_count;

/* A handle holds positions, not a pointer, so it outlives a change of state. */
static Handle handle_of(const Device *d) { return (d->gpu + 1) << 8 | (d->slice + 1); }

static int refresh(void) {
    if (!init_count) return UNINITIALIZED;
    load_state();
    return OK;
}

static int answer_for(const Device *d) {
    if (d->delay) {
        char path[4096];
        snprintf(path, sizeof path, "%s/delayed", getenv("FAKE_GPU_DIRECTORY"));
        close(open(path, O_CREAT | O_CLOEXEC, 0666));
        while (poll(NULL, 0, d->delay)) {} /* No signal cuts it short. */
    }
    return d->traits.error;
}

static int find(Handle handle, Device **found) {
    for (int i = 0; i < state.device_count; i++)
        if (handle_of(*found = &state.devices[i]) == handle) return answer_for(*found);
    return INVALID_ARGUMENT;
}

static int give_handle(const Device *d, int if_missing, Handle *handle) {
    if (!d) return if_missing;
    *handle = handle_of(d);
    return d->traits.error;
}

#define CHECK(call) do { int code = (call); if (code) return code; } while (0)
#define DEVICE(d, handle) Device *d; CHECK(refresh()); CHECK(find(handle, &d))

int nvmlInitWithFlags(unsigned flags) {
    load_state();
    CHECK(state.init_error);
    init_count++;
    return OK;
}

int nvmlShutdown(void) {
    if (!init_count) return UNINITIALIZED;
    init_count--;
    return OK;
}

const char *nvmlErrorString(int code) { return "Fake driver error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "0.0-fake");
    return refresh();
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    CHECK(refresh());
    *count = state.gpu_count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    CHECK(refresh());
    return give_handle(device_at(index, -1), INVALID_ARGUMENT, handle);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    CHECK(refresh());
    for (Device *d = state.devices; d < state.devices + state.device_count; d++)
        if (d->index >= 0 && !strcmp(d->uuid, uuid)) return give_handle(d, NOT_FOUND, handle);
    return NOT_FOUND;
}

int nvmlDeviceGetIndex(Handle h, unsigned *index) {
    DEVICE(d, h);
    *index = d->index;
    return OK;
}

int nvmlDeviceGetMinorNumber(Handle h, unsigned *minor) {
    DEVICE(d, h);
    *minor = d->gpu;
    return OK;
}

int nvmlDeviceGetUUID(Handle h, char *text, unsigned size) {
    DEVICE(d, h);
    snprintf(text, size, "%s", d->uuid);
    return OK;
}

int nvmlDeviceGetName(Handle h, char *text, unsigned size) {
    DEVICE(d, h);
    snprintf(text, size, "%s", d->traits.name);
    return OK;
}

int nvmlDeviceGetPciInfo_v3(Handle h, Pci *pci) {
    DEVICE(d, h);
    *pci = (Pci){.bus = (d->gpu + 1) & 0xFF};
    snprintf(pci->legacy_id, sizeof pci->legacy_id, "0000:%02X:00.0", pci->bus);
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", pci->bus);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle h, MemoryV2 *memory) {
    DEVICE(d, h);
    CHECK(d->traits.memory_error);
    long long room = d->total - d->reserved, used = d->used < room ? d->used : room;
    *memory = (MemoryV2){memory->version, d->total, d->reserved, room - used, used};
    return OK;
}

int nvmlDeviceGetMemoryInfo(Handle h, Memory *memory) {
    MemoryV2 v2 = {0};
    CHECK(nvmlDeviceGetMemoryInfo_v2(h, &v2));
    *memory = (Memory){v2.total, v2.free, v2.used + v2.reserved};
    return OK;
}

int nvmlDeviceGetUtilizationRates(Handle h, unsigned rates[2]) {
    DEVICE(d, h);
    rates[0] = rates[1] = d->traits.utilization;
    return d->slice >= 0 || d->slice_count ? NOT_SUPPORTED : OK;
}

static int list_processes(Handle h, int rendering, unsigned *count, Process *processes) {
    DEVICE(d, h);
    CHECK(d->traits.processes_error);
    Process found[MAX_PROCESSES + 1];
    unsigned room = *count;
    *count = 0;
    if (rendering && d->graphics) found[(*count)++] = (Process){1, d->graphics, -1, -1};
    for (int i = 0; i < d->process_count; i++)
        if (d->processes[i].only_renders == rendering)
            found[(*count)++] = (Process){d->processes[i].pid, d->processes[i].memory,
                                          d->gpu_instance, d->compute_instance};
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) processes[i] = found[i];
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle h, unsigned *count, Process *processes) {
    return list_processes(h, 0, count, processes);
}

int nvmlDeviceGetComputeRunningProcesses_v2(Handle h, unsigned *count, Process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(h, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Handle h, unsigned *count, Process *processes) {
    return list_processes(h, 1, count, processes);
}

int nvmlDeviceGetDisplayActive(Handle h, unsigned *active) {
    DEVICE(d, h);
    *active = d->display_active;
    return OK;
}

int nvmlDeviceGetComputeMode(Handle h, unsigned *mode) {
    DEVICE(d, h);
    *mode = d->traits.compute_mode;
    return OK;
}

int nvmlDeviceGetCpuAffinity(Handle h, unsigned words, unsigned long long *mask) {
    DEVICE(d, h);
    for (unsigned i = 0; i < words; i++) mask[i] = i ? 0 : d->traits.cpu_mask;
    return d->traits.cpu_mask ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigMode(Handle h, unsigned *current, unsigned *pending) {
    DEVICE(d, h);
    *current = *pending = 1;
    return d->slice_count ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle h, unsigned *count) {
    DEVICE(d, h);
    *count = d->slice_count ? MIG_SLOTS : 0;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned slice, Handle *handle) {
    DEVICE(d, h);
    return give_handle(device_at(d->index, slice), NOT_FOUND, handle);
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle h, Handle *handle) {
    DEVICE(d, h);
    return give_handle(d->slice < 0 ? NULL : device_at(d->index, -1), INVALID_ARGUMENT, handle);
}

int nvmlDeviceGetGpuInstanceId(Handle h, unsigned *id) {
    DEVICE(d, h);
    *id = d->gpu_instance;
    return d->slice < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetComputeInstanceId(Handle h, unsigned *id) {
    DEVICE(d, h);
    *id = d->compute_instance;
    return d->slice < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetTopologyCommonAncestor(Handle first, Handle second, unsigned *level) {
    enum { ONE_SWITCH = 10, NUMA_NODE = 40, SYSTEM = 50 };
    DEVICE(a, first);
    DEVICE(b, second);
    if (a->traits.numa_node != b->traits.numa_node) *level = SYSTEM;
    else *level = a->traits.pci_switch == b->traits.pci_switch ? ONE_SWITCH : NUMA_NODE;
    return OK;
}

int nvmlDeviceGetP2PStatus(Handle first, Handle second, unsigned capability, unsigned *status) {
    enum { NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };
    DEVICE(a, first);
    DEVICE(b, second);
    int linked = a->traits.nvlink_group >= 0 && a->traits.nvlink_group == b->traits.nvlink_group;
    *status = capability != NVLINK || linked ? P2P_OK : P2P_NOT_SUPPORTED;
    return OK;
}
