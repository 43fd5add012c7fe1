// The CUDA driver functions that the Python client calls, on host memory. Like the real driver, it
// requires a current context and defers each copy until its stream is synchronized. An IPC handle
// holds a file descriptor and a size.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { kInvalidValue = 1, kInvalidContext = 201, kMapFailed = 205 };

typedef struct {
  int64_t descriptor, byte_count, padding[6];
} IpcHandle;
typedef struct {
  void *destination, *source;
  size_t byte_count;
} Stream;

// The tests read and write these variables.
_Atomic int open_handle_count, fails_to_open;
void* _Atomic awaited_stream;

static int primary_context;
static _Thread_local int context_depth;

#define REQUIRE_CONTEXT() \
  if (context_depth == 0) return kInvalidContext

int cuGetErrorName(int error, const char** name) {
  *name = error == kMapFailed ? "CUDA_ERROR_MAP_FAILED" : "CUDA_ERROR_UNKNOWN";
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetUuid_v2(char* uuid, int device) {
  memset(uuid, 1 + device, 16);
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &primary_context;
  return device == 0 ? 0 : kInvalidValue;
}

int cuCtxPushCurrent_v2(void* context) {
  ++context_depth;
  return context == &primary_context ? 0 : kInvalidContext;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = &primary_context;
  return context_depth-- > 0 ? 0 : kInvalidContext;
}

int cuIpcOpenMemHandle_v2(uint64_t* address, IpcHandle handle, unsigned flags) {
  REQUIRE_CONTEXT();
  if (fails_to_open || flags != 1) return kMapFailed;
  *address = (uint64_t)mmap(NULL, handle.byte_count, PROT_READ | PROT_WRITE, MAP_SHARED,
                            (int)handle.descriptor, 0);
  ++open_handle_count;
  return 0;
}

int cuIpcCloseMemHandle(uint64_t address) {
  REQUIRE_CONTEXT();
  --open_handle_count;
  return address != 0 ? 0 : kInvalidValue;
}

int cuStreamCreate(Stream** stream, unsigned flags) {
  REQUIRE_CONTEXT();
  *stream = calloc(1, sizeof(Stream));
  return flags == 1 ? 0 : kInvalidValue;
}

int cuStreamDestroy_v2(Stream* stream) {
  REQUIRE_CONTEXT();
  free(stream);
  return 0;
}

int cuMemcpyDtoDAsync_v2(uint64_t destination, uint64_t source, size_t byte_count, Stream* stream) {
  REQUIRE_CONTEXT();
  *stream = (Stream){(void*)destination, (void*)source, byte_count};
  return 0;
}

int cuStreamSynchronize(Stream* stream) {
  REQUIRE_CONTEXT();
  if (stream->byte_count > 0) memcpy(stream->destination, stream->source, stream->byte_count);
  stream->byte_count = 0;
  return 0;
}

// An event holds the stream on which it was last recorded.
int cuEventCreate(void*** event, unsigned flags) {
  REQUIRE_CONTEXT();
  *event = calloc(1, sizeof(void*));
  return flags == 2 ? 0 : kInvalidValue;
}

int cuEventDestroy_v2(void** event) {
  REQUIRE_CONTEXT();
  free(event);
  return 0;
}

int cuEventRecord(void** event, void* stream) {
  REQUIRE_CONTEXT();
  *event = stream;
  return 0;
}

int cuStreamWaitEvent(Stream* stream, void** event, unsigned flags) {
  REQUIRE_CONTEXT();
  awaited_stream = *event;
  return stream != NULL && flags == 0 ? 0 : kInvalidValue;
}
