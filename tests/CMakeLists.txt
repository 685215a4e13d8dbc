find_package(doctest REQUIRED)
option(QR_TEST_MODELS "Model-check the protocols (needs SPIN)" OFF)

function(qr_add_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  # Ranks wait for each other, so tests that compete for the device would time out.
  set_tests_properties(${name} PROPERTIES TIMEOUT 1200 RESOURCE_LOCK device LABELS run)
endfunction()

add_library(qr_test_main OBJECT)
qr_target_sources(qr_test_main support/main.cpp)
target_include_directories(qr_test_main PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(qr_test_main PUBLIC doctest::doctest)

function(qr_add_doctests target)
  add_executable(${target})
  qr_target_sources(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE qr_test_main)
endfunction()

# One program, so that the kernels are linked once, and one CTest test for each of its files.
set(suites conversion codec collective numerics kernel argument sequence failure process)
list(TRANSFORM suites APPEND _test.cpp OUTPUT_VARIABLE sources)
qr_add_doctests(qr_tests ${sources})
target_link_libraries(qr_tests PRIVATE qr_common)
foreach(suite ${suites})
  qr_add_test(${suite} qr_tests --source-file=*/${suite}_test.cpp)
  set_tests_properties(${suite} PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 \\|")
endforeach()

qr_add_doctests(qr_bit_pattern_test bit_pattern_test.cpp)
qr_add_test(bit_pattern qr_bit_pattern_test)

qr_add_test(qr_demo qr_demo --count 100000)
qr_add_test(qr_files bash ${CMAKE_CURRENT_SOURCE_DIR}/qr_files_test $<TARGET_FILE:qr_files>)
qr_add_test(qr_bench qr_bench --ranks 1,3 --bytes 6,20KiB --repeats 1 --pin-codec --csv qr_bench.csv)
qr_add_test(qr_stress qr_stress)
if(TARGET qr_mpi)
  qr_add_test(qr_mpi ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:qr_mpi>)
  set_tests_properties(qr_mpi PROPERTIES ENVIRONMENT
    "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_rmaps_base_oversubscribe=1;PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe")
endif()

if(NOT QR_SANITIZE)
  include(building.cmake)
endif()
if(QR_TEST_MODELS)
  add_subdirectory(models)
endif()
