#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <portackpt/portackpt.hpp>
#include <utility>

namespace portackpt::libtorch {
namespace detail {

inline constexpr auto kScalarTypes = std::to_array<std::pair<DType, at::ScalarType>>({
    {DType::boolean, at::kBool},
    {DType::int8, at::kChar},
    {DType::int16, at::kShort},
    {DType::int32, at::kInt},
    {DType::int64, at::kLong},
    {DType::uint8, at::kByte},
    {DType::uint16, at::kUInt16},
    {DType::uint32, at::kUInt32},
    {DType::uint64, at::kUInt64},
    {DType::float16, at::kHalf},
    {DType::float32, at::kFloat},
    {DType::float64, at::kDouble},
    {DType::complex32, at::kComplexHalf},
    {DType::complex64, at::kComplexFloat},
    {DType::complex128, at::kComplexDouble},
    {DType::bfloat16, at::kBFloat16},
    {DType::float8_e5m2, at::kFloat8_e5m2},
    {DType::float8_e4m3fn, at::kFloat8_e4m3fn},
    {DType::float8_e4m3fnuz, at::kFloat8_e4m3fnuz},
    {DType::float8_e5m2fnuz, at::kFloat8_e5m2fnuz},
});

[[noreturn]] inline void refuse(const Reader& reader, const std::string& problem,
                                ErrorCode code = ErrorCode::mismatch) {
  throw Error(code, reader.file() + ": " + problem);
}

inline at::ScalarType scalar_type(const Reader& reader, const std::string& path, const Info& info) {
  if (info.type != "tensor" || info.is_group) {
    refuse(reader, path + " is of type " + info.type + ", not a dense tensor; check the path");
  }
  for (const auto& [dtype, type] : kScalarTypes) {
    if (dtype == info.dtype) return type;
  }
  refuse(reader,
         path + " is " + describe(info.dtype, info.shape) +
             ", which the libtorch header does not support; read its bytes",
         ErrorCode::unsupported);
}

// The tensor at `path`, which must have the shape of `target`.
inline Info fitting(const Reader& reader, const std::string& path, const torch::Tensor& target) {
  Info info = reader.info(path);
  scalar_type(reader, path, info);
  if (target.sizes() != at::IntArrayRef(info.shape)) {
    refuse(reader, c10::str(path, " is ", describe(info.dtype, info.shape),
                            " in the file but has the shape ", target.sizes(),
                            " in the target; build the model that was saved"));
  }
  return info;
}

}  // namespace detail

// One tensor, in the dtype that it was saved with.
inline torch::Tensor load_tensor(const Reader& reader, const std::string& path,
                                 torch::Device device = torch::kCPU) {
  const Info info = reader.info(path);
  const torch::Tensor tensor = torch::empty(info.shape, detail::scalar_type(reader, path, info));
  reader.read(path, info.dtype, tensor.data_ptr(), info.nbytes);
  return tensor.to(device);
}

// A box of one tensor, such as the part that this rank holds. No more than that is read.
inline torch::Tensor load_box(const Reader& reader, const std::string& path, const Box& box,
                              torch::Device device = torch::kCPU) {
  const Info info = reader.info(path);
  const at::ScalarType type = detail::scalar_type(reader, path, info);
  // A box that is too large gets no memory, and is then refused by the read.
  const auto fits = [](std::int64_t size, std::int64_t whole) {
    return size >= 0 && size <= whole;
  };
  const torch::Tensor tensor =
      torch::empty(std::ranges::equal(box.size, info.shape, fits) ? box.size : Shape{0}, type);
  reader.read_box(path, box, info.dtype, tensor.data_ptr(), tensor.nbytes());
  return tensor.to(device);
}

inline void save_tensor(Writer& writer, const std::string& path, const torch::Tensor& tensor,
                        Attributes attributes = {}) {
  for (const auto& [dtype, type] : detail::kScalarTypes) {
    if (type != tensor.scalar_type() || tensor.layout() != at::kStrided || tensor.is_meta())
      continue;
    const torch::Tensor values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    attributes.insert(attributes.begin(), {"device", tensor.device().str()});
    if (tensor.requires_grad() && tensor.is_leaf()) {
      attributes.push_back({"requires_grad", std::int64_t{1}});
    }
    return writer.add_dataset(path, dtype, tensor.sizes().vec(), values.const_data_ptr(),
                              std::move(attributes));
  }
  throw Error(ErrorCode::unsupported, writer.file() + ": " + path + " is a " + tensor.toString() +
                                          "; make it a dense tensor of an ordinary dtype");
}

}  // namespace portackpt::libtorch
