// Ordinary operators reach CPU kernels through Paddle's own fallback. That is unlike a real device in
// a few ways, and there the simulated one registers kernels of its own.

#define PADDLE_WITH_CUSTOM_DEVICE  // as in the wheel

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/place.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/phi/core/kernel_utils.h"

namespace {

using phi::DataType;
using phi::DenseTensor;
using phi::DeviceContext;
using Device = const phi::CustomContext&;
using In = const DenseTensor&;
using Ins = std::vector<const DenseTensor*>;
using Out = DenseTensor*;

const DeviceContext& Host() {
  return *paddle::experimental::DeviceContextPool::Instance().Get(phi::CPUPlace());
}

template <typename... Parameters>
auto CpuKernel(const char* name, DataType dtype) {
  return phi::KernelFactory::Instance()
      .SelectKernel(name, {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype})
      .GetVariadicKernelFn<void (*)(const DeviceContext&, Parameters...)>();
}

size_t Bytes(In x) { return x.numel() * phi::SizeOf(x.dtype()); }

DataType Wide(DataType dtype) {
  return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16 ? DataType::FLOAT32 : dtype;
}

DenseTensor HostZeros(In like, DataType dtype) {
  DenseTensor zeros;
  zeros.Resize(like.dims());
  void* data = Host().Alloc(&zeros, dtype);
  std::memset(data, 0, Bytes(zeros));
  return zeros;
}

// A copy on the host. Zeros if `x` has no buffer: autograd drops one that no wanted gradient needs.
DenseTensor ToHost(In x, DataType dtype) {
  DenseTensor copy = HostZeros(x, x.dtype()), result = HostZeros(x, dtype);
  if (!x.initialized() || !x.numel()) return result;
  std::memcpy(copy.data(), x.data(), Bytes(x));
  if (dtype == x.dtype()) return copy;
  // Paddle's CPU cast to float16 is wrong for some values that should become 0.
  if (dtype == DataType::FLOAT16 && x.dtype() == DataType::FLOAT32) {
    for (float *value = copy.data<float>(), *end = value + x.numel(); value < end; ++value) {
      if (std::abs(*value) < 1e-12f) *value = 0;
    }
  }
  CpuKernel<In, DataType, Out>("cast", x.dtype())(Host(), copy, dtype, &result);
  return result;
}

// Shape inference has already given `out` its shape and dtype.
void Store(Device device, In x, Out out) {
  const DenseTensor result = ToHost(x, out->dtype());
  void* data = device.Alloc(out, out->dtype());
  if (result.numel()) std::memcpy(data, result.data(), Bytes(result));
}

// One argument of a device kernel, as the CPU's kernel takes it.
template <typename Option>
struct Argument {
  Option value;
  Option Get() { return value; }
  void Finish(Device) {}
};

template <>
struct Argument<In> {
  DenseTensor host;
  Argument(In x) : host(ToHost(x, Wide(x.dtype()))) {}
  In Get() { return host; }
  void Finish(Device) {}
};

template <>
struct Argument<Out> {
  Out out;
  DenseTensor host;
  Argument(Out out) : out(out), host(out ? HostZeros(*out, Wide(out->dtype())) : DenseTensor()) {}
  Out Get() { return out ? &host : nullptr; }
  void Finish(Device device) {
    if (out) Store(device, host, out);
  }
};

template <>
struct Argument<const Ins&> {
  std::vector<DenseTensor> hosts;
  Ins pointers;
  Argument(const Ins& ins) {
    for (const DenseTensor* x : ins) hosts.push_back(ToHost(*x, Wide(x->dtype())));
    for (const DenseTensor& host : hosts) pointers.push_back(&host);
  }
  const Ins& Get() { return pointers; }
  void Finish(Device) {}
};

template <>
struct Argument<std::vector<Out>> {
  std::vector<Argument<Out>> outs;
  Argument(const std::vector<Out>& outs) : outs(outs.begin(), outs.end()) {}
  std::vector<Out> Get() {
    std::vector<Out> hosts;
    for (auto& out : outs) hosts.push_back(out.Get());
    return hosts;
  }
  void Finish(Device device) {
    for (auto& out : outs) out.Finish(device);
  }
};

// The CPU's kernel, with 16-bit tensors widened to float32.
template <typename... Parameters>
void RunOnHost(const char* name, DataType dtype, Device device, Parameters... given) {
  [&](auto&&... arguments) {
    CpuKernel<Parameters...>(name, Wide(dtype))(Host(), arguments.Get()...);
    (arguments.Finish(device), ...);
  }(Argument<Parameters>{given}...);
}

template <const char* kName, typename... Rest>
void OnHost(Device device, In x, Rest... rest) {
  RunOnHost<In, Rest...>(kName, x.dtype(), device, x, rest...);
}

template <const char* kName, typename... Rest>
void Select(Device device, In condition, In x, Rest... rest) {
  RunOnHost<In, In, Rest...>(kName, x.dtype(), device, condition, x, rest...);
}

void ConcatGrad(Device device, const Ins& x, In incoming, const phi::Scalar& axis, std::vector<Out> outs) {
  RunOnHost<const Ins&, In, const phi::Scalar&, std::vector<Out>>("concat_grad", incoming.dtype(), device, x,
                                                                  incoming, axis, outs);
}

void Cast(Device device, In x, DataType, Out out) { Store(device, x, out); }

// Eager mode has already shared the buffer; a static graph has not.
void View(Device device, In x, const phi::IntArray&, Out out) {
  if (!out->Holder() || out->Holder() != x.Holder()) Store(device, x, out);
}

// Whether the real plugin has the kernel, or for a gradient its forward. See `ordinary_kernels` in
// devices.py.
bool IsListed(std::string name, DataType dtype) {
  const char* list = std::getenv("SIMULATED_KERNELS");
  if (!list || !*list) return true;
  name = name.substr(0, name.find("_grad"));
  std::ifstream file(list);
  for (std::string line; std::getline(file, line);) {
    const auto has = [&](const std::string& word) {
      return (" " + line + " ").find(" " + word + " ") != line.npos;
    };
    if (has(name) && has(phi::DataTypeToString(dtype))) return true;
  }
  return false;
}

// Registers `kFunction` for the real plugin's dtypes, of those that the CPU has and the 16-bit ones.
template <auto kFunction>
void Adopt(const char* name, phi::Backend backend, bool every_dtype = false) {
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  for (const auto& [key, cpu_kernel] : phi::KernelKeyMap(kernels)) {
    if (key.backend() != phi::Backend::CPU) continue;
    for (DataType dtype : {key.dtype(), DataType::FLOAT16, DataType::BFLOAT16}) {
      if (Wide(dtype) != key.dtype() || !(every_dtype || IsListed(name, dtype))) continue;
      phi::Kernel kernel(phi::KernelImpl<decltype(kFunction), kFunction>::Compute,
                         reinterpret_cast<void*>(kFunction));
      *kernel.mutable_args_def() = cpu_kernel.args_def();
      for (auto& tensor : kernel.mutable_args_def()->input_defs()) {
        tensor.SetBackend(backend);
        if (tensor.dtype == key.dtype()) tensor.SetDataType(dtype);
      }
      for (auto& tensor : kernel.mutable_args_def()->output_defs()) tensor.SetBackend(backend);
      kernels[{backend, key.layout(), dtype}] = kernel;
    }
  }
}

constexpr char kAdd[] = "add", kMatmul[] = "matmul", kMultiplyGrad[] = "multiply_grad", kSplit[] = "split",
               kWhere[] = "where", kWhereGrad[] = "where_grad";
constexpr char kAddGrad[] = "add_grad", kMatmulGrad[] = "matmul_grad", kSlice[] = "slice",
               kTranspose[] = "transpose", kGatherNd[] = "gather_nd", kScatter[] = "scatter";
constexpr char kMultiply[] = "multiply", kDivide[] = "divide", kScale[] = "scale", kSilu[] = "silu",
               kSiluGrad[] = "silu_grad", kSoftmax[] = "softmax", kSoftmaxGrad[] = "softmax_grad";

}  // namespace

void RegisterHostKernels(const std::string& device) {
  const phi::Backend backend = phi::TransToPhiBackend(phi::CustomPlace(device, 0));
  // The fallback copies, which would hide an op that overwrites its input.
  for (const char* name : {"reshape", "squeeze", "unsqueeze"}) Adopt<View>(name, backend, true);
  // The CPU has no 16-bit kernel.
  Adopt<OnHost<kAdd, In, Out>>(kAdd, backend);
  Adopt<OnHost<kMatmul, In, bool, bool, Out>>(kMatmul, backend);
  Adopt<OnHost<kAddGrad, In, In, int, Out, Out>>(kAddGrad, backend);
  Adopt<OnHost<kMatmulGrad, In, In, bool, bool, Out, Out>>(kMatmulGrad, backend);
  Adopt<OnHost<kMultiply, In, Out>>(kMultiply, backend);
  Adopt<OnHost<kDivide, In, Out>>(kDivide, backend);
  Adopt<OnHost<kScale, const phi::Scalar&, const phi::Scalar&, bool, Out>>(kScale, backend);
  Adopt<OnHost<kSilu, Out>>(kSilu, backend);
  Adopt<OnHost<kSiluGrad, In, In, Out>>(kSiluGrad, backend);
  Adopt<OnHost<kSoftmax, int, Out>>(kSoftmax, backend);
  Adopt<OnHost<kSoftmaxGrad, In, int, Out>>(kSoftmaxGrad, backend);
  Adopt<OnHost<kGatherNd, In, Out>>(kGatherNd, backend);
  Adopt<OnHost<kScatter, In, In, bool, Out>>(kScatter, backend);
  Adopt<ConcatGrad>("concat_grad", backend);
  Adopt<Select<kWhere, In, Out>>(kWhere, backend);
  Adopt<Select<kWhereGrad, In, In, Out, Out>>(kWhereGrad, backend);
  // The fallback leaves an empty result on the CPU, and rounds wrongly to float16.
  Adopt<Store>("assign", backend);
  Adopt<Cast>("cast", backend);
  Adopt<OnHost<kSplit, const phi::IntArray&, const phi::Scalar&, std::vector<Out>>>(kSplit, backend);
  using Axes = const std::vector<int64_t>&;
  using Bounds = const phi::IntArray&;
  Adopt<OnHost<kSlice, Axes, Bounds, Bounds, Axes, Axes, Out>>(kSlice, backend);
  Adopt<OnHost<kTranspose, const std::vector<int>&, Out>>(kTranspose, backend);
  // The fallback reads a factor that autograd has dropped.
  Adopt<OnHost<kMultiplyGrad, In, In, int, Out, Out>>(kMultiplyGrad, backend);
}
