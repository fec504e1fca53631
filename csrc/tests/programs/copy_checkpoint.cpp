// copy_checkpoint FROM TO [--compress]: copies every node through the public reader and writer.
#include <iostream>
#include <map>
#include <portackpt/portackpt.hpp>

namespace {

class Copier {
 public:
  Copier(const char* from, const char* to, const portackpt::WriterOptions& options)
      : reader_(from), writer_(to, options) {}

  void run() {
    copy("");
    writer_.commit();
  }

 private:
  void copy(const std::string& path) {
    const portackpt::Info info = reader_.info(path);
    const auto [first, is_new] = first_paths_.emplace(info.id, path);
    if (!is_new) {
      writer_.link(path, first->second);
    } else if (info.is_group) {
      writer_.add_group(path, info.type, info.attributes);
      for (const auto& name : reader_.children(path, true)) copy(portackpt::join(path, name));
    } else {
      const auto data = reader_.map(path, info.dtype);
      writer_.add_dataset(path, info.dtype, info.shape, data.get(), info.attributes,
                          info.item_size);
    }
  }

  portackpt::Reader reader_;
  portackpt::Writer writer_;
  std::map<std::uint64_t, std::string> first_paths_;
};

}  // namespace

int main(int argc, char** argv) try {
  portackpt::WriterOptions options;
  options.compress = argc == 4 && argv[3] == std::string("--compress");
  if (argc != 3 && !options.compress)
    throw std::invalid_argument("usage: copy_checkpoint FROM TO [--compress]");
  Copier(argv[1], argv[2], options).run();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
