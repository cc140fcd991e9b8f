// Ordinary operators reach CPU kernels through Paddle's own fallback. That is unlike a real device in
// a few ways, and there the simulated one registers kernels of its own.

#include <cmath>
#include <cstring>
#include <stdexcept>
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

namespace {

using phi::DataType;
using phi::DenseTensor;
using phi::DeviceContext;
using In = const DenseTensor&;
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
void Store(const DeviceContext& device, In x, Out out) {
  const DenseTensor result = ToHost(x, out->dtype());
  void* data = device.Alloc(out, out->dtype());
  if (result.numel()) std::memcpy(data, result.data(), Bytes(result));
}

// One argument of a device kernel, as the CPU's kernel takes it.
template <typename Option>
struct Argument {
  Option value;
  Option Get() { return value; }
  void Finish(const DeviceContext&) {}
};

template <>
struct Argument<In> {
  DenseTensor host;
  Argument(In x) : host(ToHost(x, Wide(x.dtype()))) {}
  In Get() { return host; }
  void Finish(const DeviceContext&) {}
};

template <>
struct Argument<Out> {
  Out out;
  DenseTensor host;
  Argument(Out out) : out(out), host(out ? HostZeros(*out, Wide(out->dtype())) : DenseTensor()) {}
  Out Get() { return out ? &host : nullptr; }
  void Finish(const DeviceContext& device) {
    if (out) Store(device, host, out);
  }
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
  void Finish(const DeviceContext& device) {
    for (auto& out : outs) out.Finish(device);
  }
};

// The CPU's kernel, with 16-bit tensors widened to float32.
template <typename... Parameters>
void RunOnHost(const char* name, DataType dtype, const DeviceContext& device, Parameters... given) {
  [&](auto&&... arguments) {
    CpuKernel<Parameters...>(name, Wide(dtype))(Host(), arguments.Get()...);
    (arguments.Finish(device), ...);
  }(Argument<Parameters>{given}...);
}

template <const char* kName, typename... Rest>
void OnHost(const DeviceContext& device, In x, Rest... rest) {
  RunOnHost<In, Rest...>(kName, x.dtype(), device, x, rest...);
}

template <const char* kName, typename... Rest>
void Select(const DeviceContext& device, In condition, In x, Rest... rest) {
  RunOnHost<In, In, Rest...>(kName, x.dtype(), device, condition, x, rest...);
}

void Cast(const DeviceContext& device, In x, DataType, Out out) { Store(device, x, out); }

void View(const DeviceContext&, In x, const phi::IntArray&, Out out) { out->ShareBufferWith(x, true); }

// Registers `function` for every dtype that the CPU has, and the 16-bit ones.
template <typename Function>
void Adopt(const char* name, phi::Backend backend, Function* function) {
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  for (const auto& [key, cpu_kernel] : phi::KernelKeyMap(kernels)) {
    if (key.backend() != phi::Backend::CPU) continue;
    for (DataType dtype : {key.dtype(), DataType::FLOAT16, DataType::BFLOAT16}) {
      if (Wide(dtype) != key.dtype()) continue;
      phi::Kernel kernel(
          [](phi::KernelContext*) { throw std::runtime_error("the simulator is for eager mode only"); },
          reinterpret_cast<void*>(function));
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

}  // namespace

void RegisterHostKernels(const std::string& device) {
  const phi::Backend backend = phi::TransToPhiBackend(phi::CustomPlace(device, 0));
  // The fallback copies, which would hide an op that overwrites its input.
  for (const char* name : {"reshape", "squeeze", "unsqueeze"}) Adopt(name, backend, View);
  // The CPU has no 16-bit kernel.
  Adopt(kAdd, backend, OnHost<kAdd, In, Out>);
  Adopt(kMatmul, backend, OnHost<kMatmul, In, bool, bool, Out>);
  Adopt(kWhere, backend, Select<kWhere, In, Out>);
  Adopt(kWhereGrad, backend, Select<kWhereGrad, In, In, Out, Out>);
  // The fallback leaves an empty result on the CPU, and rounds wrongly to float16.
  Adopt("assign", backend, Store);
  Adopt("cast", backend, Cast);
  Adopt(kSplit, backend, OnHost<kSplit, const phi::IntArray&, const phi::Scalar&, std::vector<Out>>);
  // The fallback reads a factor that autograd has dropped.
  Adopt(kMultiplyGrad, backend, OnHost<kMultiplyGrad, In, In, int, Out, Out>);
}
