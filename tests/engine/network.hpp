// The ranks and the network that the multi-node tests run on. Each test program links one definition.
#pragma once

#include <quick_reduce/engine/cross_node.hpp>

namespace testing {

inline constexpr int kMembers = 4;

struct Member {
  int rank;
  quick_reduce::AllGather all_gather;
  quick_reduce::Connect connect;
  bool capturable;
};

/// Calls `visit` as each of the kMembers ranks that are in this process, with that rank's device current.
void as_each_member(const std::function<void(const Member&)>& visit);

}  // namespace testing
