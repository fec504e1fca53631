#include "hdf5/object.hpp"

#include "hdf5/lookup3.hpp"

namespace portackpt::hdf5 {
namespace {

using namespace std::string_view_literals;

enum class Message : std::uint8_t {
  dataspace = 0x01,
  link_info = 0x02,
  datatype = 0x03,
  fill_value = 0x05,
  link = 0x06,
  layout = 0x08,
  group_info = 0x0A,
  filters = 0x0B,
  attribute = 0x0C,
  attribute_info = 0x15,
  reference_count = 0x16,
};

// The constant parts, each explained in spec/hdf5-subset.md.
constexpr auto kHeaderStart = "OHDR\2\2"sv;
constexpr auto kNoDenseStorage =
    "\0\0\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF"sv;
constexpr auto kAlwaysCompact = "\0\1\xFF\xFF\6\0"sv;
constexpr auto kNoFillValue = "\3\x0A"sv;
constexpr auto kContiguous = "\3\1"sv;
constexpr auto kChunked = "\3\2"sv;
constexpr auto kTwoFiltersAndShuffle = "\2\2\2\0\1\0\1\0"sv;  // then the size of an element
constexpr auto kDeflate = "\1\0\1\0\1\0\1\0\0\0"sv;
constexpr auto kHardLinkWithUtf8Name = "\1\x11\1"sv;
constexpr auto kVersionZero = "\0"sv;

template <typename WriteBody>
void write_message(std::string& out, Message type, const WriteBody& write_body) {
  const std::size_t start = out.size();
  put<std::uint32_t>(out, type);  // then the size, and flags that stay zero
  write_body();
  put_at<std::uint16_t>(out, start + 1, out.size() - start - 4);
}

void write_fixed(std::string& out, Message type, std::string_view body) {
  write_message(out, type, [&] { out += body; });
}

void write_group(std::string& out, const Object& object) {
  write_fixed(out, Message::link_info, kNoDenseStorage);
  write_fixed(out, Message::group_info, kAlwaysCompact);
  for (const Link& link : object.links) {
    write_message(out, Message::link, [&] {
      out += kHardLinkWithUtf8Name;
      put<std::uint16_t>(out, link.name.size());
      out += link.name;
      put<std::uint64_t>(out, link.address);
    });
  }
}

void write_chunked(std::string& out, const Object& object) {
  write_message(out, Message::filters, [&] {
    out += kTwoFiltersAndShuffle;
    put<std::uint32_t>(out, object.item_size);
    out += kDeflate;
  });
  write_message(out, Message::layout, [&] {
    out += kChunked;
    put<std::uint8_t>(out, object.chunk.size() + 1);
    put<std::uint64_t>(out, object.data_address);
    for (const std::uint64_t extent : object.chunk) put<std::uint32_t>(out, extent);
    put<std::uint32_t>(out, object.item_size);
  });
}

// The filters have come before it.
void read_chunked(Cursor& body, Object& object) {
  body.expect(kChunked, "filters on a dataset that is not in chunks");
  const auto dimensions = body.get<std::uint8_t>();
  require(dimensions > 1, "chunks without a dimension");
  object.data_address = body.get<std::uint64_t>();
  object.chunk.resize(dimensions - 1);
  for (std::uint64_t& extent : object.chunk) extent = body.get<std::uint32_t>();
  require(body.get<std::uint32_t>() == object.item_size, "a shuffle of elements of another size");
}

void write_dataset(std::string& out, const Object& object) {
  write_message(out, Message::dataspace, [&] { write_dataspace(out, object.shape); });
  write_fixed(out, Message::datatype, object.datatype);
  write_fixed(out, Message::fill_value, kNoFillValue);
  if (!object.chunk.empty()) return write_chunked(out, object);
  write_message(out, Message::layout, [&] {
    out += kContiguous;
    put<std::uint64_t>(out, object.data_address);
    put<std::uint64_t>(out, object.data_size);
  });
}

void read_message(Message type, Cursor& body, Object& object) {
  switch (type) {
    case Message::dataspace:
      object.shape = read_dataspace(body);
      return;
    case Message::datatype:
      require(!body.done(), "an empty datatype");
      object.datatype = body.take(body.rest().size());
      return;
    case Message::fill_value:
      return body.expect(kNoFillValue, "a fill value");
    case Message::filters:
      body.expect(kTwoFiltersAndShuffle, "filters other than shuffle and deflate");
      object.item_size = body.get<std::uint32_t>();
      return body.expect(kDeflate, "filters other than shuffle and deflate");
    case Message::layout:
      if (object.item_size != 0) return read_chunked(body, object);
      body.expect(kContiguous, "a dataset that is not contiguous");
      object.data_address = body.get<std::uint64_t>();
      object.data_size = body.get<std::uint64_t>();
      require(object.data_size > 0 || object.data_address == kUndefinedAddress,
              "an empty dataset that has an address");
      return;
    case Message::link_info:
    case Message::attribute_info:
      return body.expect(kNoDenseStorage, "links or attributes in dense storage");
    case Message::group_info:
      return body.expect(kAlwaysCompact, "group info of another kind");
    case Message::link: {
      body.expect(kHardLinkWithUtf8Name, "a link that is not a plain hard link");
      const std::string_view name = body.take(body.get<std::uint16_t>());
      object.links.push_back({name, body.get<std::uint64_t>()});
      return;
    }
    case Message::attribute:
      object.attributes.push_back(read_attribute(body));
      return;
    case Message::reference_count:
      body.expect(kVersionZero, "a reference count of another version");
      object.references = body.get<std::uint32_t>();
      return;
  }
  throw Malformed("a header message of type " + std::to_string(static_cast<unsigned>(type)));
}

template <typename... Types>
constexpr std::uint32_t mask(Types... types) {
  return ((1U << static_cast<unsigned>(types)) | ...);
}

}  // namespace

void write_object(std::string& out, const Object& object) {
  const std::size_t start = out.size();
  out += kHeaderStart;
  put<std::uint32_t>(out, 0);
  const std::size_t messages = out.size();
  if (object.datatype.empty()) {
    write_group(out, object);
  } else {
    write_dataset(out, object);
  }
  if (!object.attributes.empty()) write_fixed(out, Message::attribute_info, kNoDenseStorage);
  for (const Attribute& attribute : object.attributes) {
    write_message(out, Message::attribute, [&] { write_attribute(out, attribute); });
  }
  if (object.references > 1) {
    write_message(out, Message::reference_count, [&] {
      out += kVersionZero;
      put<std::uint32_t>(out, object.references);
    });
  }
  put_at<std::uint32_t>(out, messages - 4, out.size() - messages);
  put<std::uint32_t>(out, lookup3(std::string_view(out).substr(start)));
}

Object read_object(Cursor& cursor, const Watcher& watch) {
  Object object;
  watch(cursor.rest().data(), object);
  cursor.expect(kHeaderStart, "bytes that are not an object header");
  Cursor messages(cursor.take(cursor.get<std::uint32_t>()));
  cursor.take(4);

  std::uint32_t seen = 0;
  while (!messages.done()) {
    watch(messages.rest().data(), object);
    const auto type = messages.get<Message>();
    const auto size = messages.get<std::uint16_t>();
    require(messages.get<std::uint8_t>() == 0, "a header message with flags");
    Cursor body(messages.take(size));
    read_message(type, body, object);
    require(body.done(), "a header message with bytes to spare");
    require((seen & mask(type) & ~mask(Message::link, Message::attribute)) == 0,
            "a repeated header message");
    seen |= mask(type);
  }
  // Without it, HDF5 libraries count no attributes.
  require(object.attributes.empty() || (seen & mask(Message::attribute_info)) != 0,
          "attributes without attribute info");
  if (!object.chunk.empty()) seen &= ~mask(Message::filters);
  seen &= ~mask(Message::attribute, Message::attribute_info, Message::reference_count);
  require(
      (seen & ~mask(Message::link)) == mask(Message::link_info, Message::group_info) ||
          seen == mask(Message::dataspace, Message::datatype, Message::fill_value, Message::layout),
      "an object that is neither a group nor a dataset");
  return object;
}

}  // namespace portackpt::hdf5
