#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include "common/ranks.hpp"

int main(int argc, char** argv) {
  common::allow_many_streams();
  return doctest::Context(argc, argv).run();
}
