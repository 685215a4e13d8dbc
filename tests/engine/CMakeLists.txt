find_package(nlohmann_json 3.9 REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
option(QR_REQUIRE_RCCL "Fail if the adapter for RCCL or NCCL cannot be compiled" OFF)

# The same cases run on threads, over MPI, and over RCCL or NCCL.
add_library(qr_multi_node_cases OBJECT)
qr_target_sources(qr_multi_node_cases multi_node_test.cpp)
target_link_libraries(qr_multi_node_cases PUBLIC doctest::doctest qr_common)

qr_add_doctests(qr_engine_tests vllm_test.cpp tune_test.cpp network_threads.cpp)
target_link_libraries(qr_engine_tests PRIVATE qr_multi_node_cases nlohmann_json::nlohmann_json)
set_source_files_properties(tune_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "QR_FIXTURES=\"${CMAKE_CURRENT_SOURCE_DIR}\";QR_PROJECT_VERSION=\"${PROJECT_VERSION}\"")
foreach(suite vllm tune multi_node)
  qr_add_test(${suite} qr_engine_tests --source-file=*/${suite}_test.cpp)
  set_tests_properties(${suite} PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 \\|")
endforeach()

function(qr_add_network name)
  add_library(qr_${name}_network OBJECT)
  qr_target_sources(qr_${name}_network network_mpi.cpp)
  target_link_libraries(qr_${name}_network PUBLIC MPI::MPI_CXX)
endfunction()

function(qr_add_network_test name)
  add_executable(qr_${name}_tests)
  target_link_libraries(qr_${name}_tests PRIVATE qr_test_main qr_multi_node_cases qr_${name}_network ${ARGN})
  qr_add_test(multi_node.${name} ${MPIEXEC_EXECUTABLE} -n 4 $<TARGET_FILE:qr_${name}_tests>)
  set_tests_properties(multi_node.${name} PROPERTIES ENVIRONMENT
    "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_rmaps_base_oversubscribe=1;PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe;NCCL_SOCKET_IFNAME=lo;NCCL_IB_DISABLE=1")
endfunction()

if(MPI_FOUND)
  qr_add_network(mpi)
  qr_add_network_test(mpi)
endif()

# examples/ has looked for the library. Its header alone is enough to compile the adapter.
set(vendor NCCL)
if(QR_BACKEND STREQUAL HIP)
  set(vendor RCCL)
endif()
if(MPI_FOUND AND QR_${vendor}_INCLUDE AND NOT QR_BACKEND STREQUAL HOST)
  qr_add_network(rccl)
  target_compile_definitions(qr_rccl_network PRIVATE QR_TEST_RCCL)
  target_include_directories(qr_rccl_network SYSTEM PRIVATE ${QR_${vendor}_INCLUDE})
  if(QR_${vendor}_LIBRARY)
    qr_add_network_test(rccl ${QR_${vendor}_LIBRARY})
  endif()
elseif(QR_REQUIRE_RCCL)
  message(FATAL_ERROR "QR_REQUIRE_RCCL needs a GPU back end, MPI and ${vendor}'s header")
endif()
