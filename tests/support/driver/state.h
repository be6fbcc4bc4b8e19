/* The fake driver's state, read afresh by every call from the file that FakeDriver writes.
 *
 *   init <code>
 *   gpu|slice <uuid> <total> <reserved> <used> <gpu instance> <compute instance>
 *   traits <error> <memory error> <processes error> <utilization> <compute mode> <cpu mask>
 *          <pci switch> <numa node> <nvlink group> <name>          (of the gpu above)
 *   graphics <memory> <display active>                             (of the gpu above)
 *   delay <milliseconds>                                           (of the gpu above)
 *   process <pid> <memory, or -1 for unknown>                      (of the gpu or slice above)
 */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DEVICES = 64, MAX_PROCESSES = 64, DRIVER_NOT_LOADED = 9, BEYOND_ALL_PIDS = 1 << 22 };

typedef struct {
    int error, memory_error, processes_error, utilization, compute_mode;
    unsigned long long cpu_mask;
    int pci_switch, numa_node, nvlink_group;
    char name[96];
} Traits;

typedef struct {
    char uuid[96];
    int gpu;   /* the card's position on the host, whatever this process may see */
    int slice; /* the slice's position on its card; -1 for the card itself */
    int index; /* the card's number in this process; -1 if it is hidden */
    int slice_count, gpu_instance, compute_instance;
    long long total, reserved, used, graphics;
    int display_active, delay;
    Traits traits;
    int process_count;
    struct { int pid, only_renders; long long memory; } processes[MAX_PROCESSES];
} Device;

static __thread struct {
    int init_error, device_count, gpu_count;
    Device devices[MAX_DEVICES];
} state;

static void add_process(Device *device, int pid, long long memory, int only_renders) {
    if (device->process_count == MAX_PROCESSES) abort();
    device->processes[device->process_count].only_renders = only_renders;
    device->processes[device->process_count].pid = pid;
    device->processes[device->process_count++].memory = memory;
    if (memory > 0) device->used += memory;
}

static int is_alive(int pid) {
    char text[512] = "";
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    FILE *file = fopen(text, "re");
    if (!file) return 0;
    char *name_end = fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    return name_end && name_end[2] != 'Z' && name_end[2] != 'X';
}

/* An allocation is an empty file named <uuid>_<pid>_<bytes>_<kind>: see fake_cuda.allocate. */
static void add_allocations(const char *directory) {
    DIR *listing = opendir(directory);
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        char uuid[96], kind[16];
        int pid;
        long long memory;
        if (sscanf(entry->d_name, "%95[^_]_%d_%lld_%15s", uuid, &pid, &memory, kind) != 4) continue;
        for (Device *d = state.devices; d < state.devices + state.device_count; d++) {
            if (strcmp(d->uuid, uuid) || !is_alive(pid)) continue;
            long long unlisted = strcmp(kind, "managed") ? 0 : memory - 1;
            int listed_pid = strcmp(kind, "contained") ? pid : pid + BEYOND_ALL_PIDS;
            add_process(d, listed_pid, memory - unlisted, !strcmp(kind, "graphics"));
            d->used += unlisted;
        }
    }
    if (listing) closedir(listing);
}

static int cgroup_allows(int gpu) {
    const char *allowed = getenv("FAKE_GPU_CGROUP");
    if (!allowed) return 1;
    char list[256], wanted[16];
    snprintf(list, sizeof list, ",%s,", allowed);
    snprintf(wanted, sizeof wanted, ",%d,", gpu);
    return strstr(list, wanted) != NULL;
}

static void load_state(void) {
    char host[256] = "", path[4096], line[512], kind[16];
    const char *directory = getenv("FAKE_GPU_DIRECTORY");
    state.init_error = DRIVER_NOT_LOADED;
    state.device_count = state.gpu_count = 0;
    if (!directory) return;
    gethostname(host, sizeof host - 1);
    snprintf(path, sizeof path, "%s/%s.gpus", directory, host);
    FILE *file = fopen(path, "re");
    if (!file) return;

    Device *card = NULL, *last = NULL;
    while (fgets(line, sizeof line, file) && sscanf(line, "%15s", kind) == 1) {
        const char *rest = line + strlen(kind);
        if (!strcmp(kind, "init")) {
            state.init_error = atoi(rest);
        } else if (!strcmp(kind, "traits")) {
            Traits *t = &card->traits;
            sscanf(rest, "%d %d %d %d %d %llu %d %d %d %95[^\n]", &t->error, &t->memory_error,
                   &t->processes_error, &t->utilization, &t->compute_mode, &t->cpu_mask,
                   &t->pci_switch, &t->numa_node, &t->nvlink_group, t->name);
        } else if (!strcmp(kind, "graphics")) {
            sscanf(rest, "%lld %d", &card->graphics, &card->display_active);
            card->used += card->graphics;
        } else if (!strcmp(kind, "delay")) {
            card->delay = atoi(rest);
        } else if (!strcmp(kind, "process")) {
            int pid;
            long long memory;
            sscanf(rest, "%d %lld", &pid, &memory);
            add_process(last, pid, memory, 0);
        } else {
            if (state.device_count == MAX_DEVICES) abort();
            last = &state.devices[state.device_count++];
            if (!strcmp(kind, "gpu")) {
                int gpu = card ? card->gpu + 1 : 0;
                *last = (Device){.gpu = gpu, .slice = -1};
                last->index = cgroup_allows(gpu) ? state.gpu_count++ : -1;
                card = last;
            } else {
                *last = (Device){.gpu = card->gpu, .slice = card->slice_count++,
                                 .index = card->index, .traits = card->traits};
            }
            sscanf(rest, "%95s %lld %lld %lld %d %d", last->uuid, &last->total, &last->reserved,
                   &last->used, &last->gpu_instance, &last->compute_instance);
        }
    }
    fclose(file);
    add_allocations(directory);
}

static Device *device_at(int index, int slice) {
    for (int i = 0; i < state.device_count && index >= 0; i++)
        if (state.devices[i].index == index && state.devices[i].slice == slice)
            return &state.devices[i];
    return NULL;
}
