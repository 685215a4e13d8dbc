// All of quick_reduce. A file that holds only kernels compiles faster with just the headers of block/ and
// codec/.
#pragma once

#include <quick_reduce/block/low_latency.hpp>
#include <quick_reduce/block/pipelined.hpp>
#include <quick_reduce/block/registers.hpp>
#include <quick_reduce/codec/fp.hpp>
#include <quick_reduce/codec/int.hpp>
#include <quick_reduce/host/collectives.hpp>
#include <quick_reduce/host/communicator.hpp>
#include <quick_reduce/host/launch.hpp>
#include <quick_reduce/host/rms_norm.hpp>
#include <quick_reduce/host/self_test.hpp>
#include <quick_reduce/host/workspace.hpp>
