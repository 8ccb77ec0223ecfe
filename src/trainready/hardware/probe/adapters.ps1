# Passed as one argument of powershell.exe, so it holds no double quote.
$root = 'HKLM:\SYSTEM\CurrentControlSet\'
$adapters = @(Get-CimInstance Win32_VideoController | ForEach-Object {
    $driver = (Get-ItemProperty -LiteralPath ($root + 'Enum\' + $_.PNPDeviceID) -ErrorAction Ignore).Driver
    $class = Get-ItemProperty -LiteralPath ($root + 'Control\Class\' + $driver) -ErrorAction Ignore
    $memory = $class.'HardwareInformation.qwMemorySize'
    if ($memory -is [byte[]]) { $memory = [BitConverter]::ToUInt64([byte[]]($memory + @(0) * 8), 0) }
    if (-not $memory) { $memory = $_.AdapterRAM }
    @{ name = $_.Name; pnp_id = $_.PNPDeviceID; driver_version = $_.DriverVersion; memory_bytes = $memory }
})
# As ASCII: to set the output's encoding would change the console that the user sits at.
[regex]::Replace((ConvertTo-Json -Compress -InputObject $adapters), '[^ -~]', { '\u{0:x4}' -f [int]$args[0].Value[0] })
