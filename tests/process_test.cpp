// One process for each rank. The test's own process never touches the GPU, so that it can fork.
#include "support/testing.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>

namespace {

using namespace testing;
using T = qr::Bfloat16;

/// An all-gather through memory that the forked ranks share.
struct Rendezvous {
  pthread_barrier_t barrier;
  std::array<std::array<std::byte, 1024>, qr::kMaxRanks> slots;
};

struct Process {
  int rank;
  int world;
  Rendezvous* rendezvous;

  void operator()(const void* mine, void* all, std::size_t bytes) const {
    std::memcpy(rendezvous->slots.at(rank).data(), mine, bytes);
    pthread_barrier_wait(&rendezvous->barrier);
    for (int peer = 0; peer < world; ++peer)
      std::memcpy(static_cast<std::byte*>(all) + peer * bytes, rendezvous->slots.at(peer).data(), bytes);
    pthread_barrier_wait(&rendezvous->barrier);
  }
};

/// Assertions cannot cross a fork, so a rank fails by its exit status.
void expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("expected " + what);
}

template <class Action>
void expect_error(qr::ErrorCode code, const std::string& words, const Action& action) {
  const qr::Error error = error_of(action);
  expect(error.code() == code && std::string(error.what()).find(words) != std::string::npos,
         words + ", not: " + error.what());
}

/// Returns each rank's wait status.
std::vector<int> fork_ranks(int world, void (*body)(const Process&)) {
  void* shared = mmap(nullptr, sizeof(Rendezvous), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(shared != MAP_FAILED);
  auto* rendezvous = static_cast<Rendezvous*>(shared);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&rendezvous->barrier, &attributes, world);

  std::vector<pid_t> children;
  for (int rank = 0; rank < world; ++rank) {
    if (children.emplace_back(fork()) != 0) continue;
    alarm(240);  // Ends the ranks that a failed one leaves at the barrier.
    try {
      const qr::DeviceScope device(rank % std::max(qr::arch::device_count(), 1));
      body({rank, world, rendezvous});
      _exit(0);
    } catch (const std::exception& error) {
      static_cast<void>(std::fprintf(stderr, "rank %d: %s\n", rank, error.what()));
      _exit(1);
    }
  }
  std::vector<int> statuses(world, -1);
  for (int rank = 0; rank < world; ++rank) waitpid(children[rank], &statuses[rank], 0);
  munmap(shared, sizeof(Rendezvous));
  return statuses;
}

void expect_right_sums(qr::Communicator& communicator) {
  const auto stream = qr::arch::make_stream();
  const common::Checker checker(4U << 20U, stream.get());
  for (const auto operation : kOperations) {
    for (const std::size_t count : {77, 300'001}) {
      checker.enqueue<T>(communicator, {operation, count, qr::Level::kInt6, {}}, stream.get());
    }
  }
  checker.enqueue<T>(communicator,
                     {qr::Operation::kAllReduce, 200, qr::Level::kFp, pinned(qr::Algorithm::kOneShot)},
                     stream.get());
  const common::Tally tally = checker.tally(stream.get());
  communicator.check();
  expect(tally.calls == 7 && tally.wrong == 0, "right sums");
}

}  // namespace

TEST_CASE("ranks connect through an all-gather, one of them late") {
  for (const int world : {2, 3}) {
    const auto statuses = fork_ranks(world, [](const Process& process) {
      if (process.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      qr::Communicator communicator(process.rank, process.world, process, test_config());
      expect_right_sums(communicator);
    });
    CHECK(statuses == std::vector<int>(world, 0));
  }
}

TEST_CASE("ranks connect through exported handles, and close at different times") {
  const auto statuses = fork_ranks(2, [](const Process& process) {
    for (int cycle = 0; cycle < 2; ++cycle) {
      qr::Communicator communicator(process.rank, process.world, test_config());
      const qr::Handle mine = communicator.export_handle();
      qr::Handle all(2 * mine.size());
      process(mine.data(), all.data(), mine.size());
      if (process.rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      const auto middle = all.begin() + static_cast<std::ptrdiff_t>(mine.size());
      communicator.open_handles({{all.begin(), middle}, {middle, all.end()}});
      expect_right_sums(communicator);
      if (process.rank == cycle) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    }
  });
  CHECK(statuses == std::vector<int>{0, 0});
}

TEST_CASE("set-up fails on all ranks or none, and can be tried again") {
  const auto statuses = fork_ranks(2, [](const Process& process) {
    const auto connect = [&](const qr::AllGather& all_gather, const qr::Config& config) {
      return [&, all_gather, config] {
        const qr::Communicator communicator(process.rank, process.world, all_gather, config);
      };
    };
    qr::Config unexportable = test_config();
    if (process.rank == 1) unexportable.memory = qr::Memory::kPinnedHost;
    expect_error(qr::ErrorCode::kSetup, "failed on rank 1: could not export", connect(process, unexportable));

    qr::Config larger = test_config();
    larger.workspace_bytes <<= process.rank;
    expect_error(qr::ErrorCode::kSetup, "workspace_bytes", connect(process, larger));

    const auto garbling = [&](const void* mine, void* all, std::size_t bytes) {
      process(mine, all, bytes);
      if (process.rank == 1)
        std::memset(static_cast<std::byte*>(all) + offsetof(qr::detail::HandleContents, ipc), 0,
                    sizeof(qr::arch::IpcHandle));
    };
    expect_error(qr::ErrorCode::kSetup, "failed on rank 1: could not open", connect(garbling, test_config()));

    qr::Communicator communicator(process.rank, process.world, process, test_config());
    expect_right_sums(communicator);
  });
  CHECK(statuses == std::vector<int>{0, 0});
}

TEST_CASE("when a process is killed, every survivor gets an error that names it and can close") {
  const auto statuses = fork_ranks(3, [](const Process& process) {
    qr::Config config = test_config();
    config.timeout = std::chrono::seconds(3);
    const auto stream = qr::arch::make_stream();
    const common::Buffer<T> tensor(constant_tensors<T>(1, 100'000, 1)[0], stream.get());
    qr::Communicator communicator(process.rank, process.world, process, config);
    for (int call = 0; call < 3; ++call) {
      if (call == 2 && process.rank == 1) {
        qr::arch::synchronize(stream.get());
        static_cast<void>(std::raise(SIGKILL));
      }
      communicator.all_reduce(tensor.data(), tensor.data(), tensor.size(), qr::Level::kInt8, stream.get());
    }
    expect(all_nan(tensor.read(stream.get())), "NaN");
    expect_error(qr::ErrorCode::kTimeout, "waiting for rank 1", [&] { communicator.check(); });
    communicator.close();
  });
  CHECK(statuses == std::vector<int>{0, SIGKILL, 0});
}
