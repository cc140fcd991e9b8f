// Wine 8 lacks this part of Windows 10, which every Rust extension imports.
#include <windows.h>

extern "C" {

BOOLEAN WINAPI SystemFunction036(void* buffer, ULONG length);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(void* buffer, SIZE_T length) {
  return SystemFunction036(buffer, static_cast<ULONG>(length));
}
}
