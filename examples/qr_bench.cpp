// Times the public Communicator over ranks, dtypes, levels and sizes.
#include "bench/own_kernel.hpp"
#include "bench/timing.hpp"
#include "bench/workload.hpp"
#include "common/cli.hpp"

#if defined(QR_VENDOR_LIBRARY)
#include "bench/vendor_library.hpp"
#endif

#include <cstdio>
#include <fstream>

namespace {

struct Arguments {
  std::vector<int> worlds;
  std::vector<std::string> dtypes{"fp16", "bf16"};
  std::vector<std::string> levels{"FP", "INT8", "INT6", "INT4"};
  bool accurate = false;
  std::vector<std::size_t> sizes;
  qr::Operation operation = qr::Operation::kAllReduce;
  qr::Options options;
  bench::Method method;
  std::size_t offset = 0;
  bool over_pcie = false;
  bool own_kernel = false;
  std::string csv;
};

struct Row {
  int world;
  std::string dtype;
  std::string level;  ///< Or what else was timed.
  std::size_t bytes;
  bench::Timing timing;
  std::optional<qr::Plan> plan;
};

/// Prints rows as they come, and writes them to the CSV file if there is one.
class Report {
 public:
  Report(const std::string& path, double link_rate) : path_(path), link_rate_(link_rate) {
    if (!path.empty()) csv_.open(path);
    write("world,dtype,level,bytes,us,codec,algorithm,blocks,bytes_sent,host_us,link_use");
    if (link_rate > 0) std::printf("PCIe carries %.1f GB/s each way\n", link_rate / 1e3);
    std::printf("%5s %5s %5s %10s %10s  %s\n", "ranks", "dtype", "level", "bytes", "us", "plan");
  }

  /// `link_ranks` is how many ranks' traffic shares the link.
  void add(const Row& row, int link_ranks) {
    using qr::detail::concat;
    std::string plan = ",,,";
    std::string note;
    std::string link_use;
    if (const auto& used = row.plan) {
      const char* algorithm = qr::to_string(used->schedule.algorithm);
      plan = concat(qr::to_string(used->level), ',', algorithm, ',', used->schedule.blocks, ',',
                    used->bytes_sent);
      note = concat(qr::to_string(used->level), ", ", algorithm, ", ", used->schedule.blocks, " blocks");
      if (link_rate_ > 0) {
        link_use =
            concat(static_cast<double>(used->bytes_sent * link_ranks) / row.timing.device_us / link_rate_);
        note += ", link use " + link_use;
      }
    }
    std::printf("%5d %5s %5s %10zu %10.2f  %s\n", row.world, row.dtype.c_str(), row.level.c_str(), row.bytes,
                row.timing.device_us, note.c_str());
    write(concat(row.world, ',', row.dtype, ',', row.level, ',', row.bytes, ',', row.timing.device_us, ',',
                 plan, ',', row.timing.host_us, ',', link_use));
  }

 private:
  void write(const std::string& line) {
    if (path_.empty() || csv_ << line << '\n' << std::flush) return;
    throw std::runtime_error(path_ + ": " + std::generic_category().message(errno));
  }

  std::string path_;
  std::ofstream csv_;
  double link_rate_;
};

template <class T>
class Sweep {
 public:
  Sweep(const Arguments& arguments, common::Ranks& ranks, std::string dtype, Report& report)
      : arguments_(arguments),
        ranks_(ranks),
        dtype_(std::move(dtype)),
        report_(report),
        workload_(ranks, pool_bytes(arguments)) {}

  void run() {
    for (const std::string& name : arguments_.levels) {
      const qr::Level level = common::level_of(name, arguments_.accurate);
      for (const std::size_t bytes : arguments_.sizes) time_level(level, bytes);
    }
    for (const std::size_t bytes : arguments_.sizes) time_copy(bytes);
#if defined(QR_VENDOR_LIBRARY)
    if (ranks_.share_a_device()) return;
    const bench::VendorLibrary library(ranks_.world());
    bench::Method method = arguments_.method;
    method.threads = true;
    for (const std::size_t bytes : arguments_.sizes) {
      // It rounds to T after every addition.
      time(QR_VENDOR_LIBRARY, bytes, method, common::kRounding<T> * ranks_.world(), std::nullopt,
           [&](int rank, const T* input, T* output) {
             library.run(arguments_.operation, rank, input, output, count(bytes), ranks_.stream(rank));
           });
    }
#endif
  }

 private:
  static std::size_t pool_bytes(const Arguments& arguments) {
    const std::size_t largest = *std::max_element(arguments.sizes.begin(), arguments.sizes.end());
    return std::max<std::size_t>(common::kOnGpu ? 256U << 20U : 0, largest + arguments.offset * sizeof(T)) +
           4096;
  }

  /// `bytes` is the larger of a rank's two tensors.
  [[nodiscard]] std::size_t count(std::size_t bytes) const {
    return bytes / sizeof(T) / (arguments_.operation == qr::Operation::kAllReduce ? 1 : ranks_.world());
  }

  void time_level(qr::Level level, std::size_t bytes) {
    if (count(bytes) == 0)
      throw std::runtime_error("--bytes " + std::to_string(bytes) + " is too small to hold a value");
    const qr::Plan plan = ranks_[0].plan<T>(arguments_.operation, count(bytes), level, arguments_.options);
    time(qr::to_string(level), bytes, arguments_.method, bench::tolerance<T>(plan.level), plan,
         [&](int rank, const T* input, T* output) {
           if (arguments_.own_kernel) {
             return bench::run_own_kernel(ranks_.view(rank), plan, arguments_.operation, input, output,
                                          count(bytes), ranks_.stream(rank));
           }
           common::run(ranks_[rank], arguments_.operation, input, output, count(bytes), level,
                       ranks_.stream(rank), arguments_.options);
         });
  }

  /// The floor: every rank copies its input to its output.
  void time_copy(std::size_t bytes) {
    time("copy", bytes, arguments_.method, std::nullopt, std::nullopt,
         [&](int rank, const T* input, T* output) {
           common::copy_by_kernel(output - arguments_.offset, input - arguments_.offset, bytes,
                                  ranks_.stream(rank));
         });
  }

  template <class Call>
  void time(const char* name, std::size_t bytes, const bench::Method& method, std::optional<double> tolerance,
            const std::optional<qr::Plan>& plan, Call call) {
    const std::size_t span = bytes / sizeof(T) + arguments_.offset;
    workload_.spoil_outputs(span);
    const bench::Timing timing = bench::measure(
        ranks_, method, bench::batch_size(bytes),
        [&](int rank, int nth) {
          const std::size_t first = workload_.place(nth, span) + arguments_.offset;
          call(rank, workload_.input(rank) + first, workload_.output(rank) + first);
        },
        [&] {
          if (tolerance) workload_.check(arguments_.operation, arguments_.offset, count(bytes), *tolerance);
        });
    report_.add({ranks_.world(), dtype_, name, bytes, timing, plan},
                ranks_.share_a_device() ? ranks_.world() : 1);
  }

  const Arguments& arguments_;
  common::Ranks& ranks_;
  std::string dtype_;
  Report& report_;
  bench::Workload<T> workload_;
};

void benchmark(Arguments arguments) {
  const int devices = qr::arch::device_count();
  arguments.method.threads = arguments.method.eager;
  qr::Config config;
  config.memory = arguments.over_pcie ? qr::Memory::kPinnedHost : qr::Memory::kPeer;

  std::printf("%s, %d device(s)\n", common::describe_device().c_str(), devices);
  Report report(arguments.csv, arguments.over_pcie ? bench::host_link_rate() : 0);
  for (const int world : arguments.worlds) {
    common::Ranks ranks(world, config);
    if (ranks.share_a_device()) std::printf("%d ranks share one device\n", world);
    for (const std::string& dtype : arguments.dtypes) {
      common::with_dtype(dtype,
                         [&](auto value) { Sweep<decltype(value)>(arguments, ranks, dtype, report).run(); });
    }
  }
}

void declare(CLI::App& app, Arguments& arguments) {
  for (std::size_t bytes = 16U << 10U; bytes <= (common::kOnGpu ? 64U : 1U) << 20U; bytes *= 4)
    arguments.sizes.push_back(bytes);
  // With several GPUs, only the groups that have one for each rank.
  for (const int world : {2, 4, 8}) {
    if (qr::arch::device_count() < 2 || world <= qr::arch::device_count()) arguments.worlds.push_back(world);
  }
  const std::map<std::string, qr::Operation> operations{{"all-reduce", qr::Operation::kAllReduce},
                                                        {"reduce-scatter", qr::Operation::kReduceScatter},
                                                        {"all-gather", qr::Operation::kAllGather}};
  const auto list = [&](const char* flag, auto& values, const char* help) {
    return app.add_option(flag, values, help)->delimiter(',')->capture_default_str();
  };
  list("--ranks", arguments.worlds, "Group sizes")->check(CLI::Range(1, qr::kMaxRanks));
  list("--dtype", arguments.dtypes, "Tensor types")->transform(common::dtype_names());
  list("--level", arguments.levels, "Levels")->transform(common::level_names());
  app.add_flag("--accurate", arguments.accurate, common::kAccurateHelp);
  list("--bytes", arguments.sizes, "Sizes of a rank's larger tensor, such as 64KiB")
      ->transform(common::byte_size());
  app.add_option_function<std::string>(
         "--operation",
         [&, operations](const std::string& name) { arguments.operation = operations.at(name); },
         "Default: all-reduce")
      ->transform(CLI::IsMember(operations, CLI::ignore_case));
  app.add_flag("--pin-codec", arguments.options.pin_codec, "Use each level's own codec at every size");
  app.add_flag("--cast", arguments.options.cast, "Quantize bf16 in packed fp16 arithmetic");
  app.add_option("--max-blocks", arguments.options.max_blocks, "Cap on a call's blocks");
  app.add_option("--row-length", arguments.options.row_length,
                 "Batch-invariant mode, with rows of this many values");
  app.add_option("--offset", arguments.offset, "Misalign the tensors by this many elements")
      ->check(CLI::Range(0, 1024));
  app.add_flag("--own-kernel", arguments.own_kernel,
               "Run each plan in a kernel that uses the block API (bf16; FP or INT4)")
      ->excludes("--cast", "--row-length");
  app.add_flag("--eager", arguments.method.eager, "Launch calls one by one instead of in a graph");
  app.add_flag("--pcie", arguments.over_pcie,
               "Put the workspaces in pinned host memory, so that PCIe is the link");
  app.add_option("--repeats", arguments.method.repeats, "Timings to take the median of")
      ->check(CLI::Range(1, 1000));
  app.add_option("--csv", arguments.csv, "Also write the results to this file")->type_name("FILE");
}

}  // namespace

int main(int argc, char** argv) {
  Arguments arguments;
  return common::run_program(
      argc, argv, "Times collectives, checking each result first.",
      [&](CLI::App& app) { declare(app, arguments); }, [&] { benchmark(arguments); });
}
