/* libcuda.so.1: enough for the real CUDA runtime to judge its version, and for torch's own calls. */
#include "machine.h"

static int initialised_by;

static int status(void) { return initialised_by == getpid() ? 0 : 3; /* CUDA_ERROR_NOT_INITIALIZED */ }

/* As the real one, it does not work in the child of a process that called it. */
int cuInit(unsigned flags) {
  if (!initialised_by) open_uvm(), initialised_by = getpid();
  return status();
}

int cuDriverGetVersion(int *version) { return *version = setting("STUB_DRIVER_CUDA"), 0; }
int cuCtxGetCurrent(void **context) { return *context = &initialised_by, status(); }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  return *flags = 0, *is_active = initialised_by != 0, 0;
}

UNUSED(cuDeviceGet) UNUSED(cuDeviceGetAttribute) UNUSED(cuGetErrorString) UNUSED(cuMemAddressFree)
UNUSED(cuMemAddressReserve) UNUSED(cuMemCreate) UNUSED(cuMemExportToShareableHandle)
UNUSED(cuMemGetAllocationGranularity) UNUSED(cuMemGetAllocationPropertiesFromHandle)
UNUSED(cuMemImportFromShareableHandle) UNUSED(cuMemMap) UNUSED(cuMemRelease)
UNUSED(cuMemRetainAllocationHandle) UNUSED(cuMemSetAccess) UNUSED(cuMemUnmap)
UNUSED(cuMemsetD32Async) UNUSED(cuStreamWriteValue32)
