#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <portackpt/writer.hpp>

#include "library/draft.hpp"
#include "library/vocabulary.hpp"

namespace portackpt {
namespace {

using library::Draft;

hdf5::Attributes for_the_core(Attributes attributes) {
  hdf5::Attributes result;
  for (Attribute& each : attributes)
    result.push_back({std::move(each.name), std::move(each.value)});
  return result;
}

Attributes of_type(const char* type) { return {{"type", std::string(type)}}; }

}  // namespace

Writer::Writer(const std::string& file, const WriterOptions& options)
    : file_(file), draft_(std::make_unique<Draft>(file, options)) {}
Writer::Writer(Writer&& other) noexcept = default;
Writer& Writer::operator=(Writer&& other) noexcept = default;
Writer::~Writer() = default;

template <typename Edit>
void Writer::edit(std::string_view path, const Edit& change) {
  const auto explained = [&](const char* what) {
    return file_ + ": cannot write " + library::shown(path) + ": " + what;
  };
  if (!draft_) throw std::invalid_argument(explained("the writer is closed; make a new one"));
  try {
    change();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(explained(error.what()));
  } catch (const Error& error) {
    draft_.reset();
    throw Error(error.code(), explained(error.what()));
  } catch (...) {
    draft_.reset();
    throw;
  }
}

void Writer::add_dataset(std::string_view path, DType dtype, const Shape& shape, const void* data,
                         Attributes attributes, std::size_t item_size) {
  edit(path, [&] {
    if (std::any_of(shape.begin(), shape.end(), [](std::int64_t extent) { return extent < 0; })) {
      throw std::invalid_argument(describe(dtype, shape) + " has a negative dimension");
    }
    if (dtype == DType::string && (item_size == 0 || item_size >= checkpoint::kMaxMetadataSize)) {
      throw std::invalid_argument("a string's item size must be from 1 to 2^31 - 1");
    }
    const auto text_size = static_cast<std::uint32_t>(item_size);
    draft_->add_dataset(path,
                        checkpoint::make_dataset(dtype, {shape.begin(), shape.end()}, text_size),
                        for_the_core(std::move(attributes)), data);
  });
}

void Writer::add(std::string_view path, DType dtype, const Shape& shape, const void* data,
                 std::string_view device) {
  add_dataset(path, dtype, shape, data, {{"device", std::string(device)}});
}

void Writer::set(std::string_view path, std::nullptr_t) {
  add_dataset(path, DType::uint8, {0}, nullptr, of_type("none"));
}

void Writer::set(std::string_view path, std::complex<double> value) {
  add_dataset(path, DType::complex128, {}, &value, of_type("complex"));
}

void Writer::set(std::string_view path, std::string_view text) {
  if (checkpoint::is_text(text) && text.size() < checkpoint::kMaxMetadataSize) {
    const std::string_view padded = text.empty() ? std::string_view("\0", 1) : text;
    return add_dataset(path, DType::string, {}, padded.data(), of_type("str"), padded.size());
  }
  edit(path, [&] {
    // Escaping removes NULs and surrogates, which a text may hold, and leaves what it may not.
    if (checkpoint::is_text(escape(text))) return;
    throw std::invalid_argument("the string is not UTF-8; convert it, or store it as bytes");
  });
  const auto size = static_cast<std::int64_t>(text.size());
  add_dataset(path, DType::uint8, {size}, text.data(), of_type("str"));
}

void Writer::set_integer(std::string_view path, std::uint64_t bits, bool is_signed) {
  if (is_signed || bits <= std::uint64_t{std::numeric_limits<std::int64_t>::max()}) {
    return add_dataset(path, DType::int64, {}, &bits, of_type("int"));
  }
  std::array<char, 18> text{'0', 'x'};  // the top bit is set, so all 16 digits are needed
  std::to_chars(text.data() + 2, text.data() + text.size(), bits, 16);
  add_dataset(path, DType::string, {}, text.data(), of_type("int"), text.size());
}

void Writer::add_group(std::string_view path, std::string_view type, Attributes attributes) {
  const auto is_type = [](const Attribute& each) { return each.name == "type"; };
  attributes.erase(std::remove_if(attributes.begin(), attributes.end(), is_type), attributes.end());
  if (type != "dict") attributes.insert(attributes.begin(), {"type", std::string(type)});
  edit(path, [&] { draft_->add_group(path, for_the_core(std::move(attributes))); });
}

void Writer::link(std::string_view path, std::string_view target) {
  edit(path, [&] { draft_->link(path, target); });
}

void Writer::commit() {
  // A commit that fails for any reason has handed some groups to the core, so it cannot be retried.
  edit("", [&] { std::exchange(draft_, nullptr)->commit(); });
}

}  // namespace portackpt
