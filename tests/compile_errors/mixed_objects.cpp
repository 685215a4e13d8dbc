// Linked with objects of a GPU back end.
#define QR_BACKEND_HOST
#include <quick_reduce/arch/backend.hpp>
