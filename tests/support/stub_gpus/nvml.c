/* libnvidia-ml.so.1. A handle is the GPU's index plus one. */
#include <dirent.h>
#include <signal.h>

#include "machine.h"

enum { INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long bytes;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned version; bytes total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; bytes used; unsigned instances[2]; } Process;

/* Of the living processes that hold memory on the GPU, the first `most`. Returns their count. */
static unsigned holders(long handle, Process *found, unsigned most) {
  DIR *folder = opendir(getenv("STUB_STATE"));
  unsigned count = 0;
  int gpu, pid;
  for (struct dirent *entry; count < most && (entry = readdir(folder));) {
    if (sscanf(entry->d_name, "%d-%d", &gpu, &pid) != 2 || gpu != handle - 1 || kill(pid, 0)) continue;
    char path[4096];
    state_path(path, sizeof path, gpu, pid);
    FILE *file = fopen(path, "r");
    found[count] = (Process){pid};
    count += fscanf(file, "%llu", &found[count].used) == 1;
    fclose(file);
  }
  closedir(folder);
  return count;
}

static bytes used(long handle) {
  Process found[64];
  bytes sum = 0;
  for (unsigned count = holders(handle, found, 64); count--;) sum += found[count].used;
  return sum;
}

int cuInit(unsigned flags);
int nvmlInit(void) { return has_fault("cuda-in-nvml") ? cuInit(0) : open_uvm(); }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit(); }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "an error of the stub NVML"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = setting("STUB_GPUS"), 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = setting("STUB_DRIVER_CUDA"), 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  return snprintf(text, size, "%s", getenv("STUB_DRIVER")), 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
  unsigned count = setting("STUB_GPUS");
  *handle = has_fault("nvml-order") ? count - index : index + 1;
  return index < count ? 0 : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  int index;
  return sscanf(uuid, UUID, &index) == 1 ? (*handle = index + 1, 0) : NOT_FOUND;
}

int nvmlDeviceGetComputeMode(long handle, int *mode) { return *mode = 3 * has_fault("exclusive"), 0; }
int nvmlDeviceGetIndex(long handle, unsigned *index) { return *index = handle - 1, 0; }

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
  return snprintf(text, size, UUID, (int)handle - 1), 0;
}

int nvmlDeviceGetName(long handle, char *text, unsigned size) {
  return snprintf(text, size, "%s", getenv("STUB_NAME")), 0;
}

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
  bytes total = setting("STUB_MIB") * MIB + RESERVED, taken = used(handle) + RESERVED;
  return *memory = (Memory){total, total - taken, taken}, 0;
}

int nvmlDeviceGetMemoryInfo_v2(long handle, Memory2 *memory) {
  bytes total = setting("STUB_MIB") * MIB, taken = used(handle);
  return *memory = (Memory2){memory->version, total + RESERVED, RESERVED, total - taken, taken}, 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *processes) {
  Process found[64];
  unsigned room = *count;
  if ((*count = holders(handle, found, 64)) > room) return INSUFFICIENT_SIZE;
  if (*count) memcpy(processes, found, *count * sizeof *found);
  return 0;
}

/* For torch's out-of-memory message, which lists the GPU's processes. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *handle) { return *handle = 1, 0; }
int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned *count) { return *count = 0, 0; }
UNUSED(nvmlDeviceGetNvLinkRemoteDeviceType) UNUSED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
