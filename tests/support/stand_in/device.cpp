// The stand-in device's memory, and the operators that make or describe a tensor without computing.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <unordered_set>

namespace {

using namespace c10;
using at::Tensor;
using std::optional;

const Device kDevice(DeviceType::PrivateUse1, 0);
const DispatchKeySet kKeys(DispatchKey::PrivateUse1);

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    return {data, data, &free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} device_memory;

// Ordinary memory, but remembered, because only pinned memory can be copied without a wait.
struct PinnedMemory : DeviceMemory {
  static inline std::mutex lock;
  static inline auto& blocks = *new std::unordered_set<const void*>;  // outlives every tensor

  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    std::scoped_lock held(lock);
    blocks.insert(data);
    return {data, data, &release, Device(DeviceType::CPU)};
  }
  static void release(void* data) {
    std::scoped_lock held(lock);
    blocks.erase(data);
    free_cpu(data);
  }
  static bool holds(const void* data) {
    std::scoped_lock held(lock);
    return blocks.contains(data);
  }
} pinned_memory;

// FSDP frees a gathered parameter by resizing its storage to nothing.
void resize_storage(const Storage& storage, size_t size) {
  DataPtr fresh = device_memory.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) {
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// As autograd sees it: one device with one stream. Python's streams are in timeline.py.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kDevice.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
};

Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device>,
             optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_memory, kKeys, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype,
                     optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_memory, kKeys,
                                           dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat> format) {
  TensorImpl* description = tensor.unsafeGetTensorImpl();
  if (tensor.sizes() != size) description->set_sizes_contiguous(size);
  if (format) description->empty_tensor_restride(*format);
  size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (tensor.numel() && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size,
                    IntArrayRef stride) {
  TensorImpl* description = tensor.unsafeGetTensorImpl();
  description->set_storage_keep_dtype(std::move(storage));
  description->set_sizes_contiguous(size);
  if (!stride.empty()) description->set_sizes_and_strides(size, stride);
  description->set_storage_offset(offset);
  return tensor;
}

// The same memory as a CPU tensor, which keeps the device's tensor alive.
Tensor host_view(const Tensor& tensor) {
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "This tensor's memory was freed.");
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void*) {},
                       at::TensorOptions(tensor.dtype()));
}

REGISTER_ALLOCATOR(DeviceType::PrivateUse1, &device_memory);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(stand_in, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("host_view(Tensor tensor) -> Tensor");
  library.impl("host_view", DispatchKey::PrivateUse1, host_view);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

// Autocast leaves alone whatever kernels.py does not list.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace
