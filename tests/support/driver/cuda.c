/* As much of libcuda.so.1 as it takes to ask "which GPU do I have?". */
#include <ctype.h>

#include "state.h"

enum { OK, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE };

static pid_t initialized_in;
static int visible_count;
static char visible[MAX_DEVICES][96];

static Device *named_by(const char *entry) {
    if (isdigit(*entry)) {
        Device *first_slice = device_at(atoi(entry), 0);
        return first_slice ? first_slice : device_at(atoi(entry), -1);
    }
    Device *found = NULL;
    for (Device *d = state.devices; d < state.devices + state.device_count; d++) {
        if (d->index < 0 || strncmp(d->uuid, entry, strlen(entry))) continue;
        if (found) return NULL;
        found = d;
    }
    return found;
}

static int make_visible(const Device *d) {
    if (!d || d->traits.error || visible_count == MAX_DEVICES) return 0;
    strcpy(visible[visible_count++], d->uuid);
    return 1;
}

int cuInit(unsigned flags) {
    if (!initialized_in) {
        initialized_in = getpid();
        load_state();
        const char *visible = getenv("CUDA_VISIBLE_DEVICES");
        if (visible) {
            char *list = strdup(visible), *rest, *entry = strtok_r(list, ", ", &rest);
            while (entry && make_visible(named_by(entry))) entry = strtok_r(NULL, ", ", &rest);
            free(list);
        } else {
            for (int i = 0; i < state.gpu_count; i++) make_visible(device_at(i, -1));
        }
        if (state.init_error) visible_count = 0;
    }
    if (initialized_in != getpid()) return NOT_INITIALIZED;
    return visible_count ? OK : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    if (initialized_in != getpid() || !visible_count) return NOT_INITIALIZED;
    *count = visible_count;
    return OK;
}

int cuDeviceGet(int *device, int ordinal) {
    int count, code = cuDeviceGetCount(&count);
    if (code) return code;
    *device = ordinal;
    return 0 <= ordinal && ordinal < count ? OK : INVALID_DEVICE;
}

int cuDeviceGetUuid_v2(unsigned char bytes[16], int device) {
    int code = cuDeviceGet(&device, device);
    if (code) return code;
    const char *digits = visible[device] + strlen("GPU-");
    for (int i = 0; i < 16; i++, digits += 2) {
        if (*digits == '-') digits++;
        sscanf(digits, "%2hhx", &bytes[i]);
    }
    return OK;
}

/* A process has a context on each GPU where it holds memory. */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    int code = cuDeviceGet(&device, device);
    if (code) return code;
    load_state();
    *flags = *active = 0;
    const Device *d = named_by(visible[device]);
    for (int i = 0; d && i < d->process_count; i++)
        *active |= d->processes[i].pid % BEYOND_ALL_PIDS == getpid();
    return OK;
}

/* Tests assign this, as a kernel that fails would. */
int fake_fatal_error;

int cuStreamQuery(void *stream) { return fake_fatal_error; }

int cuCtxGetCurrent(void **context) {
    *context = NULL;
    return OK;
}
