/* The machine that the stubs describe. `Gpus.env` in __init__.py sets these variables. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ull << 20)
#define MOST_GPUS 16
#define RESERVED (480 * MIB) /* by the driver; NVML counts it in the total, and CUDA does not */
#define UUID "GPU-00000000-0000-0000-0000-%012d"
/* torch looks these up before it words an out-of-memory error, and calls none of them. */
#define UNUSED(name) int name() { abort(); }

static inline int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

static inline int has_fault(const char *name) {
  return getenv("STUB_FAULT") && !strcmp(getenv("STUB_FAULT"), name);
}

/* Under driver 580, both cuInit and nvmlInit leave this device open. */
static inline int open_uvm(void) {
  char path[4096];
  snprintf(path, sizeof path, "%s/nvidia-uvm", getenv("STUB_STATE"));
  return open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600) < 0;
}

/* A process keeps the bytes that it holds on a GPU in the file STUB_STATE/GPU-PID. */
static inline void state_path(char *path, size_t size, int gpu, int pid) {
  snprintf(path, size, "%s/%d-%d", getenv("STUB_STATE"), gpu, pid);
}
