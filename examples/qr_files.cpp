// Tries a codec on tensors from files.
#include "common/cli.hpp"
#include "common/reference.hpp"

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>

namespace {

namespace fs = std::filesystem;

struct Arguments {
  std::string dtype;
  std::string level;
  bool accurate = false;
  bool cast = false;
  std::string prefix;
  std::vector<std::string> files;
};

[[noreturn]] void refuse(const std::string& file, const std::string& reason) {
  throw std::runtime_error(file + ": " + reason);
}

template <class T>
common::Tensors<T> read_tensors(const Arguments& arguments) {
  common::Tensors<T> tensors;
  for (const std::string& file : arguments.files) {
    std::error_code error;
    const auto bytes = fs::file_size(file, error);
    if (error) refuse(file, error.message());
    if (bytes % sizeof(T) != 0)
      refuse(file, std::to_string(bytes) + " bytes are no whole number of " + arguments.dtype + " values");
    if (!tensors.empty() && bytes != tensors[0].size() * sizeof(T)) {
      refuse(file, "has " + std::to_string(bytes) + " bytes, but " + arguments.files[0] + " has " +
                       std::to_string(tensors[0].size() * sizeof(T)));
    }
    auto& tensor = tensors.emplace_back(bytes / sizeof(T));
    std::ifstream stream(file, std::ios::binary);
    if (!stream.read(reinterpret_cast<char*>(tensor.data()), static_cast<std::streamsize>(bytes))) {
      refuse(file, std::generic_category().message(errno));
    }
  }
  return tensors;
}

std::vector<std::string> output_files(const Arguments& arguments) {
  std::vector<std::string> outputs;
  for (std::size_t rank = 0; rank < arguments.files.size(); ++rank) {
    const std::string& output = outputs.emplace_back(arguments.prefix + "." + std::to_string(rank));
    if (fs::is_directory(output)) refuse(output, "is a directory");
    for (const std::string& input : arguments.files) {
      if (fs::exists(output) && fs::equivalent(input, output))
        refuse(output, "is also an input: choose another --out");
    }
  }
  return outputs;
}

/// Writes all of the files or none.
template <class T>
void write_tensors(const std::vector<std::string>& files, const common::Tensors<T>& tensors) {
  const auto partial = [&](std::size_t rank) { return files[rank] + ".partial" + std::to_string(getpid()); };
  for (std::size_t rank = 0; rank < files.size(); ++rank) {
    std::ofstream stream(partial(rank), std::ios::binary);
    stream.write(reinterpret_cast<const char*>(tensors[rank].data()),
                 static_cast<std::streamsize>(tensors[rank].size() * sizeof(T)));
    stream.close();
    if (stream) continue;
    const std::string reason = std::generic_category().message(errno);
    for (std::size_t written = 0; written <= rank; ++written)
      static_cast<void>(std::remove(partial(written).c_str()));
    refuse(files[rank], reason);
  }
  for (std::size_t rank = 0; rank < files.size(); ++rank) fs::rename(partial(rank), files[rank]);
}

template <class T>
void report(std::vector<T> result, std::vector<double> exact) {
  std::size_t left_out = 0;
  double largest = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (!std::isfinite(qr::to_float(result[i]))) {
      ++left_out;
      result[i] = qr::from_float<T>(0);
      exact[i] = 0;
    }
    largest = std::max(largest, std::abs(qr::to_float(result[i]) - exact[i]));
  }
  const double error = common::relative_error(result, exact);
  std::printf("relative L2 error: %.6g (%.1f dB)\nlargest absolute error: %.6g\n", error,
              -20 * std::log10(error), largest);
  if (left_out > 0) std::printf("left out of both: %zu results that are not finite\n", left_out);
}

template <class T>
void reduce_files(const Arguments& arguments) {
  const auto tensors = read_tensors<T>(arguments);
  const auto outputs = output_files(arguments);
  const auto world = static_cast<int>(tensors.size());
  const std::size_t count = tensors[0].size();
  const qr::Level level = common::level_of(arguments.level, arguments.accurate);
  qr::Options options;
  options.pin_codec = true;
  options.cast = arguments.cast;

  common::Ranks ranks(world);
  const auto buffers = ranks.upload(tensors);
  for (int rank = 0; rank < world; ++rank) {
    T* data = buffers[rank].data();
    ranks[rank].all_reduce(data, data, count, level, ranks.stream(rank), options);
  }
  ranks.finish();
  const auto results = ranks.download(buffers);

  write_tensors(outputs, results);
  std::printf("%s: %d ranks of %zu %s values at %s\n", common::describe_device().c_str(), world, count,
              arguments.dtype.c_str(), qr::to_string(level));
  report(results[0], common::exact_sum(tensors));
}

}  // namespace

int main(int argc, char** argv) {
  Arguments arguments;
  const auto declare = [&](CLI::App& app) {
    app.add_option("--dtype", arguments.dtype, "Type of the values")
        ->required()
        ->transform(common::dtype_names());
    app.add_option("--level", arguments.level, "Codec, whatever the size")
        ->required()
        ->transform(common::level_names());
    app.add_flag("--accurate", arguments.accurate, common::kAccurateHelp);
    app.add_flag("--cast", arguments.cast, "Quantize bf16 in packed fp16 arithmetic");
    app.add_option("--out", arguments.prefix, "Rank r's result goes to PREFIX.r")
        ->required()
        ->type_name("PREFIX");
    app.add_option("files", arguments.files, "One raw little-endian tensor for each of 1 to 8 ranks")
        ->required();
  };
  return common::run_program(
      argc, argv, "All-reduces tensors from files, and compares with an fp64 sum.", declare, [&] {
        if (arguments.files.size() > qr::kMaxRanks)
          refuse(arguments.files[qr::kMaxRanks], "is one file too many: the limit is 8 ranks");
        common::with_dtype(arguments.dtype, [&](auto value) { reduce_files<decltype(value)>(arguments); });
      });
}
