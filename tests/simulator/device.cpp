// What a device needs from C++: an allocator, a guard, and the operators that only describe memory.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace {

const c10::Device kDevice(c10::kCUDA, 0), kHost(c10::kCPU);
constexpr size_t kMapped = 1 << 16;

struct Heap {
  std::mutex mutex;
  std::unordered_map<const void*, int64_t> blocks;
  std::unordered_set<const void*> mapped;
  int64_t used = 0, peak = 0, limit = INT64_MAX;
  int fill = 0xFF;  // NaN in every float type, so that a read of fresh memory shows
};

// Never destroyed: tensors outlive this library's statics.
template <bool OnDevice>
Heap& heap() {
  static auto* one = new Heap;
  return *one;
}

template <bool OnDevice>
struct HeapAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto& own = heap<OnDevice>();
    std::lock_guard lock(own.mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, own.used + int64_t(bytes) <= own.limit, "The simulated device is out of memory.");
    void* block;
    if (own.fill == 0 && bytes >= kMapped) {  // pages that are never touched take no memory
      block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      TORCH_CHECK(block != MAP_FAILED, "The simulated device could not map ", bytes, " bytes.");
      own.mapped.insert(block);
    } else {
      block = std::memset(std::aligned_alloc(64, bytes / 64 * 64 + 64), own.fill, bytes);
    }
    own.peak = std::max(own.peak, own.used += own.blocks[block] = bytes);
    return {block, block, &release, OnDevice ? kDevice : kHost};
  }

  static void release(void* block) {
    auto& own = heap<OnDevice>();
    std::lock_guard lock(own.mutex);
    const int64_t bytes = own.blocks.extract(block).mapped();
    own.used -= bytes;
    own.mapped.erase(block) ? void(munmap(block, bytes)) : std::free(block);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

HeapAllocator<true> device_allocator;
HeapAllocator<false> pinned_allocator;

// One device with one stream, on which everything is done at once.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(kDevice); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

const c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);
using Sizes = c10::IntArrayRef;
template <typename T>
using Maybe = std::optional<T>;

at::Tensor empty(Sizes sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>,
                 Maybe<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(Sizes sizes, Sizes strides, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>,
                         Maybe<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kKeys, c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& x, Sizes sizes, Maybe<c10::MemoryFormat>) {
  if (x.sizes() == sizes) return x;
  x.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  auto* storage = x.storage().unsafeGetStorageImpl();
  const size_t needed = (x.storage_offset() + x.numel()) * x.itemsize();
  if (needed > storage->nbytes()) {
    auto larger = device_allocator.allocate(needed);
    std::memcpy(larger.get(), storage->data(), storage->nbytes());
    storage->set_data_ptr_noswap(std::move(larger));
    storage->set_nbytes(needed);
  }
  return x;
}

// The same memory, as a CPU tensor.
at::Tensor on_host(const at::Tensor& x) {
  auto keep_alive = [storage = x.storage()](void*) {};
  return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), keep_alive, at::TensorOptions(x.dtype()), kHost);
}

}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* block) const override {
    std::lock_guard lock(heap<false>().mutex);
    return heap<false>().blocks.contains(block);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY(simulated, m) {
  m.def("on_host(Tensor x) -> Tensor");
  m.def("used() -> int", [] { return heap<true>().used; });
  m.def("peak() -> int", [] { return heap<true>().peak; });
  m.def("reset_peak() -> ()", [] { heap<true>().peak = heap<true>().used; });
  m.def("set_limit(int bytes) -> ()", [](int64_t bytes) { heap<true>().limit = bytes; });
  m.def("set_fill(int byte) -> ()", [](int64_t byte) { heap<true>().fill = heap<false>().fill = byte; });
}
TORCH_LIBRARY_IMPL(simulated, CUDA, m) { m.impl("on_host", on_host); }
TORCH_LIBRARY_IMPL(simulated, Autograd, m) { m.impl("on_host", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
}
