#include "hdf5/attribute.hpp"

#include "hdf5/dataspace.hpp"
#include "hdf5/datatype.hpp"

namespace portackpt::hdf5 {
namespace {

using Integers = std::vector<std::int64_t>;

constexpr std::string_view kVersionAndFlags{"\3\0", 2};
constexpr std::string_view kUtf8 = "\1";
// Not made on first use: a child forked meanwhile would inherit the lock on the exit handlers.
const std::string kInt64Type = integer_type(8, true);

}  // namespace

std::string_view value_bytes(const Attribute& attribute) {
  if (const auto* text = std::get_if<std::string>(&attribute.value)) {
    return {text->c_str(), text->empty() ? 1 : text->size()};
  }
  if (const auto* list = std::get_if<Integers>(&attribute.value)) {
    return {reinterpret_cast<const char*>(list->data()), 8 * list->size()};
  }
  return {reinterpret_cast<const char*>(&std::get<std::int64_t>(attribute.value)), 8};
}

void write_attribute(std::string& out, const Attribute& attribute) {
  const std::string_view value = value_bytes(attribute);
  const bool is_text = std::holds_alternative<std::string>(attribute.value);
  const std::string text_type = string_type(static_cast<std::uint32_t>(value.size()));
  const std::string& datatype = is_text ? text_type : kInt64Type;
  std::string dataspace;
  const auto* list = std::get_if<Integers>(&attribute.value);
  write_dataspace(dataspace, list != nullptr ? Shape{list->size()} : Shape{});

  out += kVersionAndFlags;
  put<std::uint16_t>(out, attribute.name.size() + 1);
  put<std::uint16_t>(out, datatype.size());
  put<std::uint16_t>(out, dataspace.size());
  out += kUtf8;
  out.append(attribute.name.c_str(), attribute.name.size() + 1);
  out += datatype;
  out += dataspace;
  out += value;
}

Attribute read_attribute(Cursor& cursor) {
  cursor.expect(kVersionAndFlags, "an attribute of another version");
  const auto name_size = cursor.get<std::uint16_t>();
  const auto datatype_size = cursor.get<std::uint16_t>();
  const auto dataspace_size = cursor.get<std::uint16_t>();
  cursor.expect(kUtf8, "an attribute name that is not UTF-8");
  const std::string_view name = cursor.take(name_size);
  require(name_size > 1 && name.find('\0') == name.size() - 1, "an attribute with a broken name");
  const std::string_view datatype = cursor.take(datatype_size);
  Cursor dataspace(cursor.take(dataspace_size));
  const Shape shape = read_dataspace(dataspace);
  require(dataspace.done(), "a dataspace with bytes to spare");

  Attribute attribute{std::string(name.substr(0, name.size() - 1)), {}};
  if (const auto size = string_size(datatype); size && shape.empty()) {
    const std::string_view text = cursor.take(*size);
    // A NUL within the text stays, to be refused: readers would disagree on where the text ends.
    attribute.value = std::string(text.substr(0, text.find_last_not_of('\0') + 1));
    return attribute;
  }
  require(datatype == kInt64Type && shape.size() <= 1, "an attribute of an unknown type");
  if (shape.empty()) {
    attribute.value = cursor.get<std::int64_t>();
    return attribute;
  }
  Integers list;
  while (list.size() < shape[0]) list.push_back(cursor.get<std::int64_t>());
  attribute.value = std::move(list);
  return attribute;
}

}  // namespace portackpt::hdf5
