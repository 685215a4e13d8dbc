foreach(type bf16 fp16 fp32)
  add_library(qr_norm_${type} STATIC EXCLUDE_FROM_ALL)
  qr_target_sources(qr_norm_${type} kernels_${type}.cpp)
endforeach()
