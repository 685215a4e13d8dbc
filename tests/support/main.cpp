#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>

#include "common/ranks.hpp"

int main(int argc, char** argv) {
  std::cout << std::unitbuf;  // So that a test that is killed has said where it was.
  common::allow_many_streams();
  return doctest::Context(argc, argv).run();
}
