# The package's native module; pip runs this. It takes addresses, not tensors, so it needs none of torch's
# headers or libraries, and one build serves every torch for the same kind of device.
cmake_minimum_required(VERSION 3.24)
project(quick_reduce_pytorch LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_path(QR_JSON_INCLUDE nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include REQUIRED)

include(toolchain.cmake)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
foreach(language CXX HIP CUDA)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()

# Before backend.cmake, whose options are for the GPU's compiler: nanobind itself is plain C++.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS)
install(TARGETS _native LIBRARY DESTINATION quick_reduce)

include(../backend.cmake)
add_subdirectory(../.. library)
add_subdirectory(../common common)
add_subdirectory(../norm norm)

add_library(binding OBJECT)
qr_target_sources(binding native/tuner.cpp native/collectives.cpp native/module.cpp native/policy.cpp native/rank.cpp)
target_include_directories(binding PRIVATE ..)
target_include_directories(binding SYSTEM PRIVATE ${QR_JSON_INCLUDE})
target_link_libraries(binding PRIVATE nanobind-static)
target_link_libraries(_native PRIVATE binding qr_common qr_norm_bf16 qr_norm_fp16 qr_norm_fp32 ${QR_GPU_RUNTIME})
