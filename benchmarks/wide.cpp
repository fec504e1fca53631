// The C++ rows of wide.py. A job is two lines: its name, and the path of a checkpoint without
// ".h5". The plain file has the count of tensors, their names and sizes, and then their bytes.
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <iostream>
#include <map>
#include <memory>
#include <portackpt/reader.hpp>
#include <portackpt/writer.hpp>
#include <stdexcept>
#include <utility>

namespace {

struct Tensor {
  std::string name;
  portackpt::Info info;
  std::unique_ptr<char[]> data;

  void allocate() { data.reset(new char[info.nbytes]); }
};

using Tensors = std::vector<Tensor>;

void check(bool succeeded) {
  if (!succeeded) throw std::runtime_error("the plain file failed");
}

// Every tensor, or `only` the one of that name.
Tensors load(const std::string& file, const std::string* only = nullptr) {
  const portackpt::Reader reader(file);
  Tensors tensors;
  for (const std::string& name : only != nullptr ? std::vector{*only} : reader.tensors()) {
    Tensor& tensor = tensors.emplace_back(Tensor{name, reader.info(name), nullptr});
    tensor.allocate();
    reader.read(name, tensor.info.dtype, tensor.data.get(), tensor.info.nbytes);
  }
  return tensors;
}

void save(const Tensors& tensors, const std::string& file) {
  portackpt::Writer writer(file);
  for (const auto& [name, info, data] : tensors) {
    writer.add(name, info.dtype, info.shape, data.get());
  }
  writer.commit();
}

Tensors load_plain(const std::string& file, const std::string* only = nullptr) {
  std::FILE* stream = std::fopen(file.c_str(), "rb");
  std::size_t count = 0;
  check(stream != nullptr && std::fscanf(stream, "%zu", &count) == 1);
  Tensors tensors(count);
  for (Tensor& tensor : tensors) {
    char name[256];
    std::size_t size = 0;
    check(std::fscanf(stream, "%255s %zu", name, &size) == 2);
    tensor.name = name;
    tensor.info.nbytes = size;
  }
  long skipped = 1;  // the index ends with a newline
  for (Tensor& tensor : tensors) {
    if (only != nullptr && tensor.name != *only) {
      skipped += static_cast<long>(tensor.info.nbytes);
      continue;
    }
    if (skipped != 0) check(std::fseek(stream, std::exchange(skipped, 0), SEEK_CUR) == 0);
    tensor.allocate();
    check(std::fread(tensor.data.get(), 1, tensor.info.nbytes, stream) == tensor.info.nbytes);
  }
  std::fclose(stream);
  return tensors;
}

void save_plain(const Tensors& tensors, const std::string& file) {
  std::FILE* stream = std::fopen(file.c_str(), "wb");
  check(stream != nullptr);
  std::fprintf(stream, "%zu\n", tensors.size());
  for (const auto& [name, info, data] : tensors) {
    std::fprintf(stream, "%s %zu\n", name.c_str(), static_cast<std::size_t>(info.nbytes));
  }
  for (const auto& [name, info, data] : tensors) {
    check(std::fwrite(data.get(), 1, info.nbytes, stream) == info.nbytes);
  }
  check(std::fflush(stream) == 0 && fsync(fileno(stream)) == 0 && std::fclose(stream) == 0);
}

}  // namespace

int main() {
  std::map<std::string, Tensors> held;
  for (std::string job, stem; std::getline(std::cin, job) && std::getline(std::cin, stem);) {
    const std::string ours = stem + ".h5", plain = stem + ".bin";
    const std::string out = std::filesystem::path(stem).replace_filename("out") / "saved";
    Tensors& tensors = held[stem];
    if (job == "prepare") {
      if (tensors.empty()) save_plain(tensors = load(ours), plain);
    } else if (job == "save") {
      save(tensors, out);
    } else if (job == "plain save") {
      save_plain(tensors, out);
    } else if (job == "load" || job == "open") {
      load(ours, job == "open" ? &tensors.front().name : nullptr);
    } else if (job == "plain load" || job == "plain open") {
      load_plain(plain, job == "plain open" ? &tensors.front().name : nullptr);
    } else {
      throw std::invalid_argument(job);
    }
    std::cout << std::endl;
  }
}
