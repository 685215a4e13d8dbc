find_package(CLI11 REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)

# The ready kernels, compiled once for all programs and tests.
add_library(qr_common STATIC)
target_include_directories(qr_common INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
qr_target_sources(qr_common common/kernels_bf16.cpp common/kernels_bf16_cast.cpp common/kernels_fp16.cpp
                  common/kernels_fp32.cpp)

add_custom_target(examples)

function(qr_add_program name)
  add_executable(${name})
  qr_target_sources(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_dependencies(examples ${name})
endfunction()

foreach(program qr_demo qr_files qr_bench qr_stress)
  qr_add_program(${program} qr_common CLI11::CLI11)
endforeach()

if(MPI_FOUND)
  qr_add_program(qr_mpi MPI::MPI_CXX)
endif()

# qr_bench also times the vendor's collective library if it is there.
if(NOT QR_BACKEND STREQUAL HOST)
  if(QR_BACKEND STREQUAL HIP)
    set(name RCCL)
    set(header rccl/rccl.h)
  else()
    set(name NCCL)
    set(header nccl.h)
  endif()
  string(TOLOWER ${name} library)
  set(hints ${CMAKE_HIP_COMPILER_ROCM_ROOT} ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT})
  find_path(QR_${name}_INCLUDE ${header} HINTS ${hints} PATH_SUFFIXES include)
  find_library(QR_${name}_LIBRARY ${library} HINTS ${hints} PATH_SUFFIXES lib lib64)
  if(QR_${name}_INCLUDE AND QR_${name}_LIBRARY)
    message(STATUS "qr_bench compares with ${QR_${name}_LIBRARY}")
    target_compile_definitions(qr_bench PRIVATE QR_VENDOR_LIBRARY="${name}" QR_VENDOR_LIBRARY_HEADER="${header}")
    target_include_directories(qr_bench SYSTEM PRIVATE ${QR_${name}_INCLUDE})
    target_link_libraries(qr_bench PRIVATE ${QR_${name}_LIBRARY})
  endif()
endif()
