#define QR_BACKEND_HOST
#define QR_BACKEND_HIP
#include <quick_reduce/arch/backend.hpp>
