# The ready kernels, compiled once for all programs and tests.
add_library(qr_common STATIC)
target_include_directories(qr_common INTERFACE ${PROJECT_SOURCE_DIR}/examples)
qr_target_sources(qr_common kernels_bf16.cpp kernels_bf16_cast.cpp kernels_fp16.cpp kernels_fp32.cpp)
