/* Starts PowerShell 7 under Wine, in place of pwsh.exe. POWERSHELL_FOLDER is defined when this is compiled.

   Wine maps a .NET assembly only if a module named mscoree.dll is loaded, and its own downloads Mono.
   PowerShell's runtime never calls that module, so this program takes the name itself. */
#include <windows.h>
#include <winternl.h>

typedef int (*HostMain)(int argc, wchar_t **argv, const wchar_t *host, const wchar_t *root, const wchar_t *app);

__declspec(dllexport) BOOL WINAPI _CorDllMain(HINSTANCE module, DWORD reason, void *reserved) {
    return TRUE;
}

static void rename_own_module(const wchar_t *name) {
    LIST_ENTRY *first = NtCurrentTeb()->ProcessEnvironmentBlock->Ldr->InMemoryOrderModuleList.Flink;
    LDR_DATA_TABLE_ENTRY *own = CONTAINING_RECORD(first, LDR_DATA_TABLE_ENTRY, InMemoryOrderLinks);
    UNICODE_STRING *base_name = &own->FullDllName + 1; /* the next field, which the header leaves unnamed */
    RtlInitUnicodeString(base_name, name);
}

int wmain(int argc, wchar_t **argv) {
    rename_own_module(L"mscoree.dll");
    HMODULE host = LoadLibraryW(POWERSHELL_FOLDER L"\\hostfxr.dll");
    HostMain start = (HostMain)GetProcAddress(host, "hostfxr_main_startupinfo");
    return start(argc, argv, POWERSHELL_FOLDER L"\\pwsh.exe", POWERSHELL_FOLDER, POWERSHELL_FOLDER L"\\pwsh.dll");
}
