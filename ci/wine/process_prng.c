/* bcryptprimitives.dll, which Wine 8 lacks. Every Rust program imports it: uv, tokenizers, safetensors. */
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T size) {
    return RtlGenRandom(buffer, (ULONG)size);
}
