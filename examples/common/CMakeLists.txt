# The ready kernels, compiled once for all programs and tests, in units that build side by side.
add_library(qr_common STATIC)
set_target_properties(qr_common PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(qr_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)

# `arguments` go to the macro QR_<family>_KERNELS_OF in kernels.hpp.
function(qr_add_kernels name family arguments)
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/kernels_${name}.cpp)
  file(CONFIGURE OUTPUT ${unit} CONTENT
       "#include \"common/kernels.hpp\"\nQR_${family}_KERNELS_OF(template, ${arguments})\n")
  qr_target_sources(qr_common ${unit})
endfunction()

set(names bf16 fp16 fp32)
set(types qr::Bfloat16 qr::Half float)
foreach(name type IN ZIP_LISTS names types)
  qr_add_kernels(${name}_accurate ACCURATE ${type})
  qr_add_kernels(${name}_float FLOAT ${type})
  qr_add_kernels(${name}_int INT "${type}, qr::NoCast")
endforeach()
qr_add_kernels(bf16_cast INT "qr::Bfloat16, qr::CastBf16ToFp16")
