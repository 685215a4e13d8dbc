// Where the ranks of a group that spans nodes are, and what it needs from a network library.
#pragma once

#include <quick_reduce/engine/survey.hpp>

QR_BEGIN_NAMESPACE

/// Nodes are numbered in the order of their first ranks.
struct NodeLayout {
  int rank = 0;
  int node = 0;
  int local_rank = 0;
  std::vector<std::vector<int>> ranks;  ///< By node, then by local rank.

  [[nodiscard]] int nodes() const { return static_cast<int>(ranks.size()); }
  [[nodiscard]] int node_size() const { return static_cast<int>(ranks[node].size()); }
  [[nodiscard]] int world() const { return nodes() * node_size(); }
};

/// Every rank calls it. Ranks with the same `node` name are on one node, and by default those on one machine
/// are. They need not be consecutive. It throws on all ranks unless the nodes are of one size.
inline NodeLayout find_nodes(int rank, int world, const AllGather& all_gather, const std::string& node = {}) {
  detail::check_member(rank, world, all_gather);
  const auto ids = detail::gather(all_gather, world, detail::node_id(node));
  NodeLayout layout{rank, 0, 0, {}};
  for (int other = 0; other < world; ++other) {
    int index = 0;
    while (index < layout.nodes() && ids[layout.ranks[index][0]] != ids[other]) ++index;
    if (index == layout.nodes()) layout.ranks.emplace_back();
    if (other == rank) {
      layout.node = index;
      layout.local_rank = static_cast<int>(layout.ranks[index].size());
    }
    layout.ranks[index].push_back(other);
  }
  for (const auto& mates : layout.ranks) {
    if (mates.size() == layout.ranks[0].size()) continue;
    throw Error(ErrorCode::kSetup,
                detail::concat("every node must have as many ranks, but that of rank 0 has ",
                               layout.ranks[0].size(), " and that of rank ", mates[0], " has ", mates.size()),
                mates[0]);
  }
  return layout;
}

/// A rank's link to the ranks that have its local rank on the other nodes.
struct CrossNode {
  /// Replaces `count` values in device memory by their sum over those ranks, with the same bits on each. It
  /// enqueues that on the stream, or else waits for the stream and then does it. It reports failure by
  /// throwing.
  std::function<void(void* data, std::size_t count, Dtype, Stream)> sum;
  /// Ends a sum that is waiting, for good. Any thread may call it, also repeatedly, and it must return soon
  /// and not throw. Without it, a sum that waits for a lost node ends only when the network library gives up.
  std::function<void()> abort;
  /// Whether `sum` only enqueues, in a way that a graph can capture.
  bool capturable = false;
  /// For a sum that only enqueues: whether the network has failed. Another thread asks now and then. It must
  /// not throw. Without it, a lost node is noticed at the timeout.
  std::function<bool()> has_failed = nullptr;
};

/// Makes the CrossNode of a rank, whose device is current. Every rank calls it once, and it may use the
/// AllGather of the whole group until it returns.
using Connect = std::function<CrossNode(const NodeLayout&, const AllGather&)>;

QR_END_NAMESPACE
