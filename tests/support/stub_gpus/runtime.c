/* The CUDA runtime, cuBLAS and NCCL, to preload in front of the real ones.
 *
 * Device memory is the host's, and is counted. Small copies are made. Kernels and reductions do
 * nothing. So all of torch runs as on a GPU, up to each launch, on tensors that have no values. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "machine.h"

#define CONTEXT (500 * MIB)
#define COMMUNICATOR (100 * MIB)
#define LARGEST_COPY MIB /* larger tensors stay untouched, and so take none of the host's memory */
#define SUCCEEDS(name) int name() { return 0; }
#define GIVES_HANDLE(name) int name(void **handle) { return *handle = calloc(1, 8), 0; }

int cuInit(unsigned flags);

static __thread int current, last_error;
static size_t held[MOST_GPUS];
static struct { char *start; size_t size; int device; } blocks[1 << 16];
static int block_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int fail(int error) { return last_error = error; }

/* The GPUs that CUDA_VISIBLE_DEVICES leaves, in its order. Returns their count. */
static int visible(int *gpus) {
  const char *word = getenv("CUDA_VISIBLE_DEVICES");
  int count = 0, all = setting("STUB_GPUS");
  if (!word) {
    for (; count < all; count++) gpus[count] = count;
    return count;
  }
  while (word && (sscanf(word, "%d", gpus + count) == 1 || sscanf(word, UUID, gpus + count) == 1)) {
    if (gpus[count] < 0 || gpus[count] >= all) break;
    count++;
    if ((word = strchr(word, ','))) word++;
  }
  return count;
}

static void hold(int device, long more) {
  int gpus[MOST_GPUS];
  char path[4096];
  visible(gpus);
  held[device] += more + (held[device] ? 0 : CONTEXT);
  state_path(path, sizeof path, gpus[device], getpid());
  int file = open(path, O_WRONLY | O_CREAT, 0600);
  dprintf(file, "%20zu", held[device]);
  close(file);
}

/* Devices */

int cudaGetDeviceCount(int *count) {
  int gpus[MOST_GPUS];
  if (cuInit(0)) return fail(cudaErrorInitializationError);
  return (*count = visible(gpus)) ? 0 : fail(cudaErrorNoDevice);
}

int cudaSetDevice(int device) {
  int count, error = cudaGetDeviceCount(&count);
  if (error) return error;
  return device < count ? (current = device, 0) : fail(cudaErrorInvalidDevice);
}

int cudaGetDevice(int *device) {
  return *device = current, cuInit(0) ? fail(cudaErrorInitializationError) : 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *found, int device) {
  int capability = setting("STUB_CAPABILITY");
  *found = (struct cudaDeviceProp){
      .major = capability / 10, .minor = capability % 10, .totalGlobalMem = setting("STUB_MIB") * MIB,
      .multiProcessorCount = 132, .warpSize = 32, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10,
      .sharedMemPerMultiprocessor = 228 << 10, .regsPerBlock = 1 << 16,
      .regsPerMultiprocessor = 1 << 16, .l2CacheSize = 50 * MIB, .pciBusID = device};
  snprintf(found->name, sizeof found->name, "%s", getenv("STUB_NAME"));
  return 0;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *found, int device) {
  return cudaGetDeviceProperties(found, device);
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = setting("STUB_CAPABILITY") / 10, 0;
    case cudaDevAttrComputeCapabilityMinor: return *value = setting("STUB_CAPABILITY") % 10, 0;
    case cudaDevAttrMultiProcessorCount: return *value = 132, 0;
    case cudaDevAttrWarpSize: return *value = 32, 0;
    case cudaDevAttrMaxGridDimX: return *value = 2147483647, 0;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return *value = 227 << 10, 0;
    default: return *value = 1024, 0;
  }
}

int cudaDriverGetVersion(int *version) { return *version = setting("STUB_DRIVER_CUDA"), 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **found, unsigned version,
                                     unsigned long long flags, int *status) {
  return *status = !(*found = dlsym(RTLD_DEFAULT, name)), 0;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  return last_error = 0, error;
}

/* Memory */

int cudaMemGetInfo(size_t *free, size_t *total) {
  hold(current, 0);
  *total = setting("STUB_MIB") * MIB;
  return *free = held[current] < *total ? *total - held[current] : 0, 0;
}

int cudaMalloc(void **start, size_t size) {
  size_t free, total;
  cudaMemGetInfo(&free, &total);
  if (size > free && !has_fault("endless-memory")) return fail(cudaErrorMemoryAllocation);
  if (!size) return *start = NULL, 0;
  *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*start == MAP_FAILED) return fail(cudaErrorUnknown);
  pthread_mutex_lock(&lock);
  blocks[block_count++] = (typeof(*blocks)){*start, size, current};
  hold(current, size);
  pthread_mutex_unlock(&lock);
  return 0;
}

int cudaFree(void *start) {
  pthread_mutex_lock(&lock);
  for (int n = block_count; n--;) {
    if (blocks[n].start != start) continue;
    munmap(start, blocks[n].size);
    hold(blocks[n].device, -blocks[n].size);
    blocks[n] = blocks[--block_count];
    break;
  }
  pthread_mutex_unlock(&lock);
  return 0;
}

static int device_of(const char *address) {
  int device = -1;
  pthread_mutex_lock(&lock);
  for (int n = block_count; device < 0 && n--;)
    if (address >= blocks[n].start && address < blocks[n].start + blocks[n].size) device = blocks[n].device;
  pthread_mutex_unlock(&lock);
  return device;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  int device = device_of(address);
  *found = (struct cudaPointerAttributes){.type = device < 0 ? 0 : cudaMemoryTypeDevice, .device = device};
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size) {
  if (size <= LARGEST_COPY) memmove(to, from, size);
  return 0;
}

int cudaMemset(void *to, int value, size_t size) {
  if (size <= LARGEST_COPY) memset(to, value, size);
  return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemsetAsync(void *to, int value, size_t size) { return cudaMemset(to, value, size); }
int cudaHostAlloc(void **start, size_t size) { return *start = calloc(1, size), 0; }
int cudaFreeHost(void *start) { return free(start), 0; }
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

/* Kernels */

int cudaLaunchKernel() { return has_fault("no-kernel-image") ? fail(cudaErrorNoKernelImageForDevice) : 0; }
int cudaLaunchKernelExC() { return cudaLaunchKernel(); }
int __cudaLaunchKernel() { return cudaLaunchKernel(); }
GIVES_HANDLE(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { return *count = 2, 0; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
  found->ptxVersion = found->binaryVersion = setting("STUB_CAPABILITY");
  return found->maxThreadsPerBlock = 1024, found->numRegs = 32, 0;
}

/* Streams and events */

GIVES_HANDLE(cudaStreamCreate)
GIVES_HANDLE(cudaStreamCreateWithPriority)
GIVES_HANDLE(cudaEventCreate)
GIVES_HANDLE(cudaEventCreateWithFlags)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
int cudaEventElapsedTime(float *ms) { return *ms = 1, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0, 0; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return *status = 0, 0; }

/* cuBLAS */

GIVES_HANDLE(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasDotEx)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasLtMatmul)
int cublasGetMathMode(void *handle, int *mode) { return *mode = 0, 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int most, void *results, int *count) {
  return *count = 1, 0;
}

/* NCCL. A communicator takes only buffers on its own device. */

enum { NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE };
typedef struct { char text[128]; } Id;
typedef struct { Id id; int device, ranks, rank, calls; } Comm;
static const size_t ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2}; /* by ncclDataType_t */
#define IS_INTEGER(type) ((type) >= 2 && (type) < 6) /* torch sends some floats as bytes */

int ncclGetUniqueId(Id *id) {
  static int made;
  return snprintf(id->text, sizeof id->text, "nccl-%d-%d", getpid(), made++), 0;
}

/* As the real one, it refuses two ranks of one host on one GPU. */
int ncclCommInitRank(Comm **comm, int ranks, Id id, int rank) {
  char path[4096], *host = getenv("NCCL_HOSTID");
  snprintf(path, sizeof path, "%s/%s-on-%s-%d", getenv("STUB_STATE"), id.text, host ? host : "", current);
  if (mknod(path, S_IFREG | 0600, 0)) return NCCL_INVALID_USAGE;
  hold(current, COMMUNICATOR);
  *comm = malloc(sizeof(Comm));
  return **comm = (Comm){id, current, ranks, rank}, 0;
}

int ncclCommInitRankConfig(Comm **comm, int ranks, Id id, int rank) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

static int takes(Comm *comm, size_t count, const void *one, const void *other) {
  int is_own = device_of(one) == comm->device && device_of(other) == comm->device;
  return is_own || !count ? 0 : NCCL_INVALID_ARGUMENT;
}

/* Integers really travel, in files: ZeRO 3 compares lists of them, and a save waits for them. */
static void pass_integers(Comm *comm, int sender, const void *from, void *to, size_t size) {
  char path[4096], draft[4200];
  int file;
  snprintf(path, sizeof path, "%s/%s-%d-%d", getenv("STUB_STATE"), comm->id.text, comm->calls, sender);
  snprintf(draft, sizeof draft, "%s.draft", path);
  if (comm->rank == sender) {
    if (write(file = open(draft, O_WRONLY | O_CREAT, 0600), from, size) != size) abort();
    close(file), rename(draft, path);
  }
  while ((file = open(path, O_RDONLY)) < 0) usleep(1000);
  if (read(file, to, size) != size) abort();
  close(file);
}

/* Of other numbers, every rank seems to have this one's share. */
int ncclAllGather(char *from, char *to, size_t count, int type, Comm *comm) {
  size_t size = count * ELEMENT_BYTES[type];
  for (int rank = 0; rank < comm->ranks; rank++) {
    if (IS_INTEGER(type)) pass_integers(comm, rank, from, to + rank * size, size);
    else cudaMemcpy(to + rank * size, from, size);
  }
  return comm->calls++, takes(comm, count, from, to);
}

int ncclBcast(void *both, size_t count, int type, int root, Comm *comm) {
  if (IS_INTEGER(type)) pass_integers(comm, root, both, both, count * ELEMENT_BYTES[type]);
  return comm->calls++, takes(comm, count, both, both);
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root, Comm *comm) {
  if (comm->rank == root) cudaMemcpy(to, from, count * ELEMENT_BYTES[type]);
  return ncclBcast(to, count, type, root, comm);
}

int ncclAllReduce(void *from, void *to, size_t n, int type, int op, Comm *c) { return takes(c, n, from, to); }
int ncclReduce(void *from, void *to, size_t n, int type, int op, int root, Comm *c) { return takes(c, n, from, from); }
int ncclReduceScatter(void *from, void *to, size_t n, int type, int op, Comm *c) { return takes(c, n, from, to); }
int ncclAlltoAll(void *from, void *to, size_t n, int type, Comm *c) { return takes(c, n, from, to); }
int ncclSend(void *from, size_t n, int type, int peer, Comm *c) { return takes(c, n, from, from); }
int ncclRecv(void *to, size_t n, int type, int peer, Comm *c) { return takes(c, n, to, to); }
int ncclCommGetAsyncError(Comm *comm, int *error) { return *error = 0, 0; }
int ncclCommCount(Comm *comm, int *ranks) { return *ranks = comm->ranks, 0; }
int ncclCommUserRank(Comm *comm, int *rank) { return *rank = comm->rank, 0; }
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommAbort)
