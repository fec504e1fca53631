// portackpt._core; portackpt/_core.pyi documents it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <portackpt/error.hpp>
#include <portackpt/version.hpp>

#include "checkpoint/dtypes.hpp"
#include "checkpoint/other_files.hpp"
#include "hdf5/datatype.hpp"
#include "python/atomic_file.hpp"
#include "python/dlpack.hpp"
#include "python/elements.hpp"
#include "python/gil.hpp"
#include "python/nodes.hpp"
#include "python/ranges.hpp"
#include "python/reader.hpp"
#include "python/rules.hpp"
#include "python/streams.hpp"
#include "python/writer.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

using checkpoint::Dataset;

const char* class_name(ErrorCode code) {
  switch (code) {
    case ErrorCode::format:
      return "FormatError";
    case ErrorCode::corrupt:
      return "CorruptError";
    case ErrorCode::unsupported:
      return "UnsupportedError";
    case ErrorCode::limit:
      return "LimitError";
    case ErrorCode::mismatch:
      return "MismatchError";
  }
  return "Error";
}

py::object to_python(const Error& error, const char* code = "") {
  const auto text = [](const std::string& bytes) {
    return py::bytes(bytes).attr("decode")("utf-8", "replace");
  };
  const py::object kind = py::module_::import("portackpt._errors").attr(class_name(error.code()));
  return kind(text(error.problem()), text(error.remedy()), py::arg("code") = code);
}

void set_raised(const py::object& error) { py::set_error(py::type::handle_of(error), error); }

void translate(std::exception_ptr failure) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const checkpoint::Convertible& error) {
    set_raised(to_python(error, error.is_hdf5() ? "unsealed" : "other format"));
  } catch (const Error& error) {
    set_raised(to_python(error));
  } catch (const io::SystemError& error) {
    std::string words = error.code().message();
    if (error.advice() != nullptr) words.append(" (").append(error.advice()).append(")");
    const py::object decode = py::module_::import("os").attr("fsdecode");
    set_raised(py::handle(PyExc_OSError)(error.code().value(), decode(py::bytes(words)),
                                         decode(py::bytes(error.path()))));
  }
}

py::list allocate(const std::vector<std::pair<py::str, py::tuple>>& tensors) {
  std::vector<Dataset> datasets;
  std::vector<std::uint64_t> sizes;
  sizes.reserve(tensors.size());
  for (const auto& [dtype, shape] : tensors) {
    sizes.push_back(datasets.emplace_back(dataset_from_python(dtype, shape)).size);
  }
  std::vector<io::Memory> blocks = io::allocate_many(sizes);
  py::list capsules;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    capsules.append(make_capsule(std::move(blocks[i]), datasets[i]));
  }
  return capsules;
}

void prefer_huge_pages(const std::vector<std::pair<std::uintptr_t, std::size_t>>& addresses) {
  std::vector<std::pair<char*, std::size_t>> blocks;
  blocks.reserve(addresses.size());
  for (const auto& [address, size] : addresses) blocks.emplace_back(pointer_to(address), size);
  io::prefer_huge_pages(blocks);
}

void copy(const std::vector<std::tuple<std::uintptr_t, std::uintptr_t, std::size_t>>& copies) {
  constexpr std::size_t kTaskSize = 4 << 20;
  struct Piece {
    char* to;
    const char* from;
    std::size_t size;
  };
  std::vector<Piece> pieces;
  for (const auto& [to, from, size] : copies) {
    for (std::size_t at = 0; at < size; at += kTaskSize) {
      pieces.push_back(
          {pointer_to(to + at), pointer_to(from + at), std::min(kTaskSize, size - at)});
    }
  }
  const io::Progress interruptions = make_progress(py::none());
  const WithoutGil released;
  const auto copy_piece = [&](std::size_t index, std::size_t /*worker*/) {
    std::memcpy(pieces[index].to, pieces[index].from, pieces[index].size);
    return pieces[index].size;
  };
  io::run_parallel(pieces.size(), io::usable_cores(), copy_piece, interruptions);
}

std::vector<std::uint32_t> crc32c(
    const std::vector<std::pair<std::uintptr_t, std::size_t>>& pieces) {
  std::vector<std::uint32_t> sums(pieces.size());
  std::uint64_t total = 0;
  for (const auto& piece : pieces) total += piece.second;
  const io::Progress interruptions = make_progress(py::none());
  const WithoutGil released;
  const auto sum_piece = [&](std::size_t index, std::size_t /*worker*/) {
    sums[index] = io::crc32c({pointer_to(pieces[index].first), pieces[index].second});
    return pieces[index].second;
  };
  const std::size_t workers = std::min<std::size_t>(io::usable_cores(), 1 + (total >> 20));
  io::run_parallel(pieces.size(), workers, sum_piece, interruptions);
  return sums;
}

py::dict dtype_table() {
  py::dict table;
  for (const checkpoint::DTypeInfo& row : checkpoint::dtypes()) {
    if (row.dtype == DType::string) continue;
    table[py::str(row.name)] = py::make_tuple(row.size, travels_as_integer(row.dtype));
  }
  return table;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(translate);
  io::check_signals = check_signals;
  // These make their static objects now. A child forked while another thread made one would
  // inherit a lock, and wait for ever.
  io::native_file_system();
  hdf5::string_size(hdf5::string_type(1));
  io::crc32c(std::string(64 << 10, '\0'));
  module.attr("VERSION") = PORTACKPT_VERSION;
  module.attr("DTYPES") = dtype_table();
  module.attr("MAX_DEPTH") = checkpoint::kMaxDepth;
  module.attr("MAX_NAME_SIZE") = checkpoint::kMaxNameSize;
  module.attr("MAX_RANK") = checkpoint::kMaxRank;
  module.attr("BLOCK_SIZE") = checkpoint::kDefaultBlockSize;
  module.def("allocate", allocate);
  module.def("copy", copy);
  module.def("crc32c", crc32c);
  module.def("usable_cores", io::usable_cores);
  module.def("join_pool", io::join_pool);
  module.def("fail_at_exit", [] {
    Py_AtExit([] {
      static_cast<void>(std::fflush(nullptr));
      std::_Exit(EXIT_FAILURE);
    });
  });
  module.def("release_freed_memory", &io::release_freed_memory);
  module.def("prefer_huge_pages", prefer_huge_pages, py::call_guard<WithoutGil>());

  bind_reader(module);
  bind_rules(module);
  bind_ranges(module);
  bind_elements(module);
  bind_writer(module);
  bind_atomic_file(module);
}

}  // namespace portackpt::python
