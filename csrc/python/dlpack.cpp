#include "python/dlpack.hpp"

#include <algorithm>
#include <optional>

#include "checkpoint/dtypes.hpp"

namespace portackpt::python {
namespace {

using checkpoint::Encoding;

// The layout of DLPack's DLManagedTensor, which every supported torch accepts.
struct ManagedTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
  void* context;
  void (*deleter)(ManagedTensor*);
};

constexpr std::int32_t kCpu = 1;
constexpr const char* kUnconsumed = "dltensor";

struct Owner {
  ManagedTensor tensor{};
  io::Memory memory;
  std::vector<std::int64_t> shape_and_strides;
};

std::optional<std::uint8_t> type_code(DType dtype) {
  if (dtype == DType::bfloat16) return 4;
  switch (checkpoint::info(dtype).encoding) {
    case Encoding::signed_integer:
      return 0;
    case Encoding::unsigned_integer:
      return 1;
    case Encoding::ieee_float:
      return 2;
    case Encoding::complex:
      return 5;
    case Encoding::boolean:
      return 6;
    default:
      return std::nullopt;
  }
}

// A consumer renames the capsule, and then calls the deleter itself.
void drop_if_unconsumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kUnconsumed) == 0) return;
  auto* tensor = static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, kUnconsumed));
  tensor->deleter(tensor);
}

}  // namespace

bool travels_as_integer(DType dtype) { return !type_code(dtype); }

pybind11::object make_capsule(io::Memory memory, const checkpoint::Dataset& dataset) {
  auto owner = std::make_unique<Owner>();
  owner->memory = std::move(memory);
  const std::size_t rank = dataset.shape.size();
  auto& numbers = owner->shape_and_strides;
  numbers.resize(2 * rank + 1);
  std::int64_t stride = 1;
  for (std::size_t i = rank; i-- > 0;) {
    numbers[i] = static_cast<std::int64_t>(dataset.shape[i]);
    numbers[rank + i] = stride;
    stride *= std::max<std::int64_t>(numbers[i], 1);
  }
  ManagedTensor& tensor = owner->tensor;
  tensor.data = owner->memory.get();
  tensor.device_type = kCpu;
  tensor.rank = static_cast<std::int32_t>(rank);
  tensor.type_code = type_code(dataset.dtype).value_or(0);
  tensor.type_bits = static_cast<std::uint8_t>(8 * dataset.item_size);
  tensor.type_lanes = 1;
  tensor.shape = numbers.data();
  tensor.strides = numbers.data() + rank;
  tensor.context = owner.get();
  tensor.deleter = [](ManagedTensor* self) { delete static_cast<Owner*>(self->context); };

  PyObject* capsule = PyCapsule_New(&tensor, kUnconsumed, drop_if_unconsumed);
  if (capsule == nullptr) throw pybind11::error_already_set();
  static_cast<void>(owner.release());
  return pybind11::reinterpret_steal<pybind11::object>(capsule);
}

}  // namespace portackpt::python
