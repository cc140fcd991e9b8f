// A Paddle device plugin whose two cards keep their tensors in host memory. The device type is the
// name of the folder that holds this library, so one build serves every device.

#include <dlfcn.h>
#include <execinfo.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <unordered_map>

#include "paddle/phi/backends/device_ext.h"

void RegisterVendorOps(const std::string& device);
void RegisterHostKernels(const std::string& device);

// Read by traffic.py.
extern "C" {
bool simulated_counts_reads = false;
int simulated_reads = 0;
}

namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMemory = size_t{8} << 30;

thread_local int current_card = 0;

template <typename... Arguments>
C_Status Succeed(Arguments...) {
  return C_SUCCESS;
}

template <typename Handle>
C_Status Create(C_Device, Handle* handle) {
  static char token;
  *handle = reinterpret_cast<Handle>(&token);
  return C_SUCCESS;
}

C_Status Allocate(C_Device, void** pointer, size_t size) {
  return posix_memalign(pointer, kAlignment, size) ? C_FAILED : C_SUCCESS;
}

C_Status Free(C_Device, void* pointer, size_t) {
  std::free(pointer);
  return C_SUCCESS;
}

C_Status Copy(C_Device, void* target, const void* source, size_t size) {
  std::memmove(target, source, size);
  return C_SUCCESS;
}

// The copy is the simulator's own: Paddle's fallback and our custom ops stand in for the real plugin's
// kernels, and compute on the host.
bool IsWithinKernel() {
  static thread_local std::unordered_map<void*, bool> moves_an_input;  // dladdr reads a whole symbol table
  void* frames[24];
  for (int i = backtrace(frames, std::size(frames)); i-- > 0;) {
    const auto [known, is_new] = moves_an_input.try_emplace(frames[i]);
    if (Dl_info caller; is_new && dladdr(frames[i], &caller) && caller.dli_sname) {
      known->second =
          std::strstr(caller.dli_sname, "TransformData") || std::strstr(caller.dli_sname, "run_custom_op");
    }
    if (known->second) return true;
  }
  return false;
}

C_Status CopyToHost(C_Device device, void* target, const void* source, size_t size) {
  if (simulated_counts_reads && !IsWithinKernel()) ++simulated_reads;
  return Copy(device, target, source, size);
}

template <auto kCopy>
C_Status OnStream(C_Device device, C_Stream, void* target, const void* source, size_t size) {
  return kCopy(device, target, source, size);
}

std::string FolderName() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&Allocate), &self);
  return std::filesystem::path(self.dli_fname).parent_path().filename();
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  static std::string device = FolderName(), model = "simulated";
  params->device_type = device.data();
  params->sub_device_type = model.data();

  C_DeviceInterface& api = *params->interface;
  std::memset(&api, 0, sizeof api);
  api.size = sizeof api;
  api.initialize = api.finalize = Succeed;
  api.init_device = api.deinit_device = api.synchronize_device = Succeed;
  api.set_device = [](C_Device card) { return current_card = card->id, C_SUCCESS; };
  api.get_device = [](C_Device card) { return card->id = current_card, C_SUCCESS; };
  api.create_stream = Create;
  api.create_event = Create;
  api.destroy_stream = api.query_stream = api.synchronize_stream = Succeed;
  api.destroy_event = api.query_event = api.synchronize_event = Succeed;
  api.record_event = api.stream_wait_event = Succeed;
  api.device_memory_allocate = api.host_memory_allocate = Allocate;
  api.device_memory_deallocate = api.host_memory_deallocate = Free;
  api.memory_copy_h2d = api.memory_copy_d2d = Copy;
  api.async_memory_copy_h2d = api.async_memory_copy_d2d = OnStream<Copy>;
  api.memory_copy_d2h = CopyToHost;
  api.async_memory_copy_d2h = OnStream<CopyToHost>;
  api.get_device_count = [](size_t* count) { return *count = 2, C_SUCCESS; };
  api.get_device_list = [](size_t* ids) { return ids[0] = 0, ids[1] = 1, C_SUCCESS; };
  api.device_min_chunk_size = [](C_Device, size_t* size) { return *size = kAlignment, C_SUCCESS; };
  api.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = kMemory, C_SUCCESS;
  };

  RegisterVendorOps(device);
  RegisterHostKernels(device);
}
