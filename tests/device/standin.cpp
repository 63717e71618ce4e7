// A torch device whose memory is the CPU's and whose kernels are the CPU's. standin.py builds this
// file, and describes how the device behaves.

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>

extern "C" {
int64_t standin_counts[5];  // copies to the device and to the host, the bytes of each, and waits
size_t standin_largest;     // the largest allocation on the device, in bytes
uint64_t standin_streams;   // a bit for each stream that has been given work
int64_t standin_allowed = -1;  // the allocations left before the device is full, or -1 for no end
}

namespace {

using at::Tensor;
using c10::DispatchKey;
using Lock = std::lock_guard<std::recursive_mutex>;

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(TYPE, 0), HOST(c10::DeviceType::CPU);
constexpr int JUNK = 0xFF;  // NaN as a float of any width, and -1 as an integer

// These are never destroyed, since tensors are still freed while the process exits.
auto& mutex = *new std::recursive_mutex;
auto& pinned = *new std::map<const char*, size_t>;

thread_local c10::StreamId current_stream = 0;

// Memory

struct Allocator final : c10::Allocator {
  explicit Allocator(c10::Device device) : device(device) {}

  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    if (device == DEVICE && size) {
      TORCH_CHECK_WITH(OutOfMemoryError, standin_allowed, "the stand-in is out of memory");
      if (standin_allowed > 0) standin_allowed--;
    }
    void* data = c10::alloc_cpu(size);
    if (device == DEVICE) standin_largest = std::max(standin_largest, size);
    if (device == HOST && data) pinned[static_cast<char*>(data)] = size;
    return {data, data, device == HOST ? unpin : c10::free_cpu, device};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  static void unpin(void* data) {
    Lock lock(mutex);
    pinned.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }

  c10::Device device;
};

auto* device_allocator = new Allocator(DEVICE);
auto* pinned_allocator = new Allocator(HOST);

bool is_pinned(const void* data) {
  Lock lock(mutex);
  auto block = pinned.upper_bound(static_cast<const char*>(data));
  return block != pinned.begin() && (--block, data < block->first + block->second);
}

void shape_like(const Tensor& tensor, const Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      model.sizes(), model.strides(), model.storage_offset());
}

Tensor over(c10::Storage storage, const Tensor& model) {
  auto key = storage.device() == HOST ? DispatchKey::CPU : DispatchKey::PrivateUse1;
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  shape_like(tensor, model);
  tensor._set_neg(model.is_neg());
  tensor._set_conj(model.is_conj());
  return tensor;
}

at::SparseTensorImpl* coo(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

// Gives `to` the entries of `from`, each part passed through `move`.
template <class Move>
Tensor fill_coo(Tensor to, const Tensor& from, Move move) {
  coo(to)->raw_resize_(coo(from)->sparse_dim(), coo(from)->dense_dim(), from.sizes());
  coo(to)->set_indices_and_values_unsafe(move(coo(from)->indices()), move(coo(from)->values()));
  coo(to)->set_coalesced(coo(from)->coalesced());
  return to;
}

Tensor empty_coo(DispatchKey key, const Tensor& model) {
  return at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), model.dtype());
}

// CPU tensors over the memory of device tensors, which are valid for the length of one op.
class Aliases {
 public:
  Tensor on_host(const Tensor& tensor) {
    if (!tensor.defined() || tensor.is_cpu()) return tensor;
    auto& alias = tensors_[tensor.unsafeGetTensorImpl()];
    if (alias.defined()) return alias;
    if (tensor.is_sparse()) {
      auto move = [&](const Tensor& part) { return on_host(part); };
      return alias = fill_coo(empty_coo(DispatchKey::SparseCPU, tensor), tensor, move);
    }
    const auto& own = tensor.storage();
    auto& storage = storages_[own.unsafeGetStorageImpl()];
    if (!storage) {
      c10::DataPtr data(const_cast<void*>(own.data()), HOST);
      storage = c10::Storage({}, own.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
    }
    return alias = over(storage, tensor);
  }

  // Lets a tensor follow its alias, which the op may have resized.
  void write_back(const Tensor& tensor) {
    Tensor alias = on_host(tensor);
    if (tensor.is_sparse()) {
      fill_coo(tensor, alias, to_device);
      return;
    }
    if (const auto& own = tensor.storage(); own.data() != alias.storage().data()) {
      own.set_data_ptr_noswap(device_allocator->clone(alias.storage().data(), bytes(alias)));
      own.set_nbytes(bytes(alias));
    }
    shape_like(tensor, alias);
  }

  Tensor result(const Tensor& tensor) {
    for (auto& [own, alias] : tensors_) {
      if (alias.is_same(tensor)) return Tensor(Pointer::reclaim_copy(own));
    }
    return to_device(tensor);
  }

 private:
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  static size_t bytes(const Tensor& tensor) { return tensor.storage().nbytes(); }

  static Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor.is_sparse()) {
      return fill_coo(empty_coo(DispatchKey::SparsePrivateUse1, tensor), tensor, to_device);
    }
    auto data = device_allocator->clone(tensor.storage().data(), bytes(tensor));
    return over(c10::Storage({}, bytes(tensor), std::move(data), device_allocator, true), tensor);
  }

  std::map<c10::TensorImpl*, Tensor> tensors_;
  std::map<c10::StorageImpl*, c10::Storage> storages_;
};

// Copies

void copy_now(const Tensor& to, const Tensor& from) {
  c10::InferenceMode unchecked;
  to.storage().mutable_data();  // ends any copy-on-write sharing
  Aliases aliases;
  Tensor target = aliases.on_host(to);
  over(target.storage(), target).copy_(aliases.on_host(from));
}

Tensor snapshot(const Tensor& tensor) {
  c10::InferenceMode unchecked;
  return Aliases().on_host(tensor).clone(c10::MemoryFormat::Contiguous);
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  return !std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes());
}

// A non-blocking copy for which the host has not waited yet.
struct Transfer {
  Tensor to, values;
  Tensor source;  // a pinned buffer, which must keep those values until the wait
  bool landed = false;

  void land() {
    if (!std::exchange(landed, true)) copy_now(to, values);
  }
};

auto& transfers = *new std::deque<Transfer>;
int64_t finished = 0;  // the number of transfers that have left the queue

int64_t issued() {
  Lock lock(mutex);
  return finished + transfers.size();
}

// Work on the device is in order, so it sees the copies to the device that came before it.
void land_on_device() {
  Lock lock(mutex);
  standin_streams |= uint64_t{1} << current_stream;
  for (auto& transfer : transfers) {
    if (!transfer.to.is_cpu()) transfer.land();
  }
}

void wait_for(int64_t count) {
  std::vector<Transfer> done;  // freed after the lock, since freeing a tensor may need the GIL
  Lock lock(mutex);
  standin_counts[4]++;
  while (finished < count) {
    auto& transfer = done.emplace_back(std::move(transfers.front()));
    transfers.pop_front();
    finished++;
    transfer.land();
    TORCH_CHECK(
        !transfer.source.defined() || same_bytes(snapshot(transfer.source), transfer.values),
        "a pinned buffer was overwritten before its copy to the device had finished");
  }
}

void copy_between(const Tensor& to, const Tensor& from, bool non_blocking) {
  land_on_device();
  if (to.device() == from.device() || !to.numel()) return copy_now(to, from);
  if (!non_blocking) wait_for(issued());
  Lock lock(mutex);
  standin_counts[to.is_cpu()]++;
  standin_counts[2 + to.is_cpu()] += to.nbytes();
  if (!non_blocking) return copy_now(to, from);
  for (auto& earlier : transfers) {  // a buffer may go to the host and back with no wait between
    if (earlier.to.is_alias_of(from)) earlier.land();
  }
  Transfer transfer{over(to.storage(), to), snapshot(from)};
  if (from.is_cpu() && is_pinned(from.storage().data())) transfer.source = over(from.storage(), from);
  Tensor junk = snapshot(to);
  std::memset(junk.data_ptr(), to.scalar_type() == at::kBool ? 1 : JUNK, junk.nbytes());
  copy_now(to, junk);
  transfers.push_back(std::move(transfer));
}

// Ops

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, Function function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const auto& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

// The CPU's kernels for these touch no values, and so can take device tensors as they are.
const std::set<std::string> STRUCTURAL = {
    "aten::set_", "aten::is_set_to", "aten::_nnz", "aten::sparse_dim", "aten::dense_dim",
    "aten::is_coalesced", "aten::_coalesced_", "aten::_sparse_coo_tensor_with_dims",
    "aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::copy_", "aten::copy_sparse_to_sparse_"};

void run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const auto& results = schema.returns();
  const size_t first = stack->size() - schema.arguments().size();
  const c10::DispatchKeySet host(
      keys.has(DispatchKey::Sparse) ? DispatchKey::SparseCPU : DispatchKey::CPU);

  if (name == "aten::_copy_from") {
    auto [from, to, non_blocking] = std::tuple(
        (*stack)[first].toTensor(), (*stack)[first + 1].toTensor(), (*stack)[first + 2].toBool());
    copy_between(to, from, non_blocking);
    stack->resize(first);
    return stack->push_back(to);
  }
  if (name == "aten::record_stream") return stack->resize(first);
  const auto* aliased = results.empty() ? nullptr : results[0].alias_info();
  if (STRUCTURAL.count(name) || (aliased && !aliased->isWrite())) {
    return op.redispatchBoxed(host, stack);
  }
  land_on_device();
  if (name == "aten::_local_scalar_dense") wait_for(issued());

  std::vector<Tensor> held, written;
  for (size_t at = first; at < stack->size(); at++) {
    const auto& argument = schema.arguments()[at - first];
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    const bool is_index = argument.name() == "indices" && (*stack)[at].isList();
    map_tensors((*stack)[at], [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      TORCH_CHECK(
          !tensor.is_cpu() || is_index || (!tensor.dim() && !writes),
          "Expected all tensors to be on the same device, but ", name, " got ", argument.name(),
          " on cpu and others on ", DEVICE);
      if (writes && tensor.has_storage()) tensor.storage().mutable_data();
      return (writes ? written : held).emplace_back(tensor);
    });
  }
  Aliases aliases;
  for (size_t at = first; at < stack->size(); at++) {
    auto& value = (*stack)[at];
    value = value.isDevice() ? c10::IValue(HOST)
                             : map_tensors(value, [&](auto& t) { return aliases.on_host(t); });
  }
  op.redispatchBoxed(host, stack);
  for (const auto& tensor : written) aliases.write_back(tensor);
  for (size_t at = first; at < stack->size(); at++) {
    (*stack)[at] = map_tensors((*stack)[at], [&](auto& t) { return aliases.result(t); });
  }
}

// The runtime: one device, whose streams share one queue. An event is the number of transfers
// issued before it.

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, DEVICE, id); }
  static c10::Stream pooled() {
    static std::atomic<int64_t> made = 0;
    return stream(1 + made++ % 32);
  }
  static int64_t position(void* event) { return reinterpret_cast<intptr_t>(event) - 1; }

  c10::DeviceType type() const override { return TYPE; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return pooled(); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return pooled(); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(issued() + 1);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return position(event) <= finished; }
  bool queryStream(const c10::Stream&) const override { return issued() == finished; }
  void synchronizeEvent(void* event) const override { wait_for(position(event)); }
  void synchronizeStream(const c10::Stream&) const override { wait_for(issued()); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for(issued()); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  at::Device getDeviceFromPtr(void*) const override { return DEVICE; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = device_allocator->allocate(size);
    std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  c10::SetAllocator(TYPE, device_allocator);
  c10::impl::DeviceGuardImplRegistrar(TYPE, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

// A fallback would lose to the kernels that torch has for dense tensors of any device.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() == "aten" &&
        dispatcher.findOp(name)->hasKernelForDispatchKey(DispatchKey::SparseCPU)) {
      library.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}
