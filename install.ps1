# Installs or updates trainready:   irm <url>/install.ps1 | iex
# It gets uv, installs the manager with it, and runs `trainready install`.
# The outer braces make a truncated download a syntax error; the inner keep every name out of the caller's shell.
if ($true) { & {
Set-StrictMode -Off
$ErrorActionPreference, $ProgressPreference, $PSDefaultParameterValues = 'Stop', 'SilentlyContinue', @{}
# A release stamps its wheel's address and hash here.
$RELEASE_URL=''
$RELEASE_SHA256=''
# This uv only installs the manager, which brings its own.
$UV_RELEASE='0.12.5'
$archives = @{
    AMD64 = 'x86_64-pc-windows-msvc', '4c4d49d8738847d9b71ba319e49a5688c93eac0fe6204b1df24e98528dddf39a'
    ARM64 = 'aarch64-pc-windows-msvc', '724279317fee6e5fa8ad1908e4eba2bbe764ef1ece5b3f4597927b62b1fe562a'
}
$usage = @'
Installs or updates an LLM fine-tuning environment for this machine, and verifies it.

usage: install.ps1 [options]

  -Yes               go ahead without asking
  -Force             build anew, even if nothing has changed
  -ModifyPath        add the launcher's folder to your PATH
  -Backend NAME      auto, rocm, cuda, xpu, mps or cpu
  -Gpu N[,N]         the GPUs to use, by number or architecture
  -Torch VERSION     such as 2.13 or 2.14.1+cu126
  -With NAME[,NAME]  add profiles, such as trl or ray
  -Without NAME      remove a profile, or llama-cpp
  -Name NAME         install a named environment, beside the main one
  -Jupyter           register a kernel with Jupyter; -NoJupyter undoes it
  -LlamaCpp PATH     your own build of llama.cpp; or source, vulkan, cpu, ...
  -Venv PATH         install into this virtual environment
  -From FOLDER       install from a bundle, with no network; unpack an archive first
  -For NAME          build for a compute node with this GPU, such as H100; or -Machine FILE, from its snapshot
  -NoKernels         train without our Triton kernels; -Kernels undoes it
  -Json              print the result as one JSON document
  -Help              show this, and install nothing

Each option is a variable too: $env:TRAINREADY_BACKEND = 'rocm', $env:TRAINREADY_MODIFY_PATH = 1.

TRAINREADY_HOME      where everything goes
TRAINREADY_BIN_DIR   where the `trainready` command goes (bin, in the home)
TRAINREADY_SOURCE    the manager to install: a wheel, a folder or a git URL
TRAINREADY_MIRROR    a URL or folder that stands in for vendors' hosts
'@
$switches = 'help', 'yes', 'force', 'modify-path', 'kernels', 'no-kernels', 'jupyter', 'no-jupyter', 'json'
$valued = 'backend', 'gpu', 'torch', 'with', 'without', 'name', 'llama-cpp', 'venv', 'from', 'for', 'machine'
$file = {}.File # empty under iex, where `exit` would close the caller's shell
$windows = $env:OS -eq 'Windows_NT' -or $IsWindows
$exe, $python = if ($windows) { '.exe', 'Scripts\python.exe' } else { '', 'bin/python' }
$room = 'free some space, or set TRAINREADY_HOME to a folder of yours'

function Test-FullDisk($Said) { # tools delete their half-written files as they fail, so too little room for uv and the manager counts
    try { $Said -match 'No space left|not enough space|quota exceeded|os error 112' -or ($root -and ([IO.DriveInfo]$root).AvailableFreeSpace -lt 100MB) } catch { $false }
}
function Get-Failure($Status, $Cause, $Hint, $Said) {
    if ($Status -eq 1 -and (Test-FullDisk "$Cause $Said")) { $Cause, $Hint = "the disk is full: $root", $room }
    @{ Status = $Status; Text = "error: $Cause`n`nhint: $Hint" }
}
function Exit-Setup($Status, $Cause, $Hint, $Said) { throw (Get-Failure $Status $Cause $Hint $Said) }
function Write-Stderr($Text) { [Console]::Error.WriteLine(($Text -replace '://[^/\s]*@', '://')) }
function Get-FullPath($Path) { $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($Path) -replace '(?<=[^:])[\\/]+$' }
function Get-FileUrl($Path) { 'file:' + ([Uri]::EscapeDataString($Path) -replace '%5C|%2F', '/' -replace '^(\w)%3A', '/$1:' -replace '^/(?!/)', '///') }
function Clear-Folder($Path) { try { [IO.Directory]::Delete($Path, $true) } catch { Write-Verbose "$Path stays: $_" } }
function Get-Sha256($Path) {
    $stream = [IO.File]::OpenRead($Path)
    try { [BitConverter]::ToString([Security.Cryptography.SHA256]::Create().ComputeHash($stream)) -replace '-' } finally { $stream.Dispose() }
}
function Get-Program($Names) { # a python.exe in WindowsApps may only open the Store
    (Get-Command $Names -All -CommandType Application -ErrorAction Ignore).Path | Where-Object { $_ -and $_ -notmatch 'WindowsApps' }
}
function Get-Mirrored($Url) {
    if (-not ($mirror = $env:TRAINREADY_MIRROR)) { return $Url }
    if ($mirror -notmatch '://') { $mirror = Get-FileUrl (Get-FullPath $mirror) }
    $mirror.TrimEnd('/') + ($Url -replace '^\w+:/')
}

# Not with `&`: PowerShell 5.1 turns a program's stderr into errors, and mangles quotes and non-ASCII output.
function Invoke-Program($Program, [string[]]$Words, $Variables = @{}) {
    $line = ($Words | ForEach-Object { '"' + ($_ -replace '(\\*)"', '$1$1\"' -replace '(\\+)$', '$1$1') + '"' }) -join ' '
    $start = New-Object Diagnostics.ProcessStartInfo -Property @{
        FileName = "$Program"; Arguments = $line; WorkingDirectory = "$(Get-FullPath .)"; UseShellExecute = $false
        RedirectStandardOutput = $true; StandardOutputEncoding = [Text.Encoding]::UTF8
        RedirectStandardError = $true; StandardErrorEncoding = [Text.Encoding]::UTF8
    }
    foreach ($name in $Variables.Keys) {
        if ($Variables[$name]) { $start.EnvironmentVariables[$name] = $Variables[$name] } else { $start.EnvironmentVariables.Remove($name) }
    }
    try { $child = [Diagnostics.Process]::Start($start) } catch { return @{ Status = 1; Out = ''; Said = "$_" } }
    $said, $out = $child.StandardError.ReadToEndAsync(), $child.StandardOutput.ReadToEnd()
    $child.WaitForExit()
    @{ Status = $child.ExitCode; Out = $out.Trim(); Said = $said.Result.Trim() }
}

function Read-Option($Words) { # a param() block would leave its variables in the shell that ran iex
    $options = @{}
    foreach ($name in $switches + $valued) {
        $value = [Environment]::GetEnvironmentVariable('TRAINREADY_' + $name.ToUpperInvariant().Replace('-', '_'))
        if ($value -and ($name -in $valued -or $value -notin '0', 'false', 'no', 'off')) { $options[$name] = $value }
    }
    for ($at = 0; $at -lt $Words.Count; $at++) {
        $word = "$($Words[$at])" -replace '^-y$', '-yes' -replace '^-[h?]$', '-help'
        $name = $switches + $valued | Where-Object { $word -match ('^--?' + $_.Replace('-', '-?') + ':?$') }
        if (-not $name) { Exit-Setup 2 "unknown option $word" 'install.ps1 -Help' }
        if ($name -in $switches) { $options[$name] = $word[-1] -ne ':' -or "$($Words[++$at])" -match 'true$'; continue }
        $value = @(foreach ($part in $Words[++$at]) { if ($null -ne $part) { $part.PSObject.ToString() } }) -join ',' # 2.10 as typed
        if ($value -match '^(-|$)') { Exit-Setup 2 "$word needs a value" 'install.ps1 -Help' }
        $options[$name] = if ($name -eq 'with') { "$($options.with),$value" } else { $value }
    }
    foreach ($name in 'venv', 'from', 'machine') { if ($options[$name]) { $options[$name] = Get-FullPath $options[$name] } }
    $options
}

function Find-Source {
    $source = $env:TRAINREADY_SOURCE
    if (-not $source -and $file -and [IO.Directory]::Exists("$(Split-Path $file)/src/trainready")) { $source = Split-Path $file }
    if ($source -match '^git\+|://.*\.(whl(#.*)?|tar\.gz)$') { return "trainready @ $source" }
    if ($source -match '://') { return "trainready @ git+$source" }
    if ($source -and (Test-Path -LiteralPath $source)) { return 'trainready @ ' + (Get-FileUrl (Get-FullPath $source)) }
    if ($source) { Exit-Setup 2 "TRAINREADY_SOURCE names $source, which does not exist" 'set it to a wheel, a folder or a git URL' }
    if ($RELEASE_URL) { return "trainready @ $(Get-Mirrored $RELEASE_URL)#sha256=$RELEASE_SHA256" }
    Exit-Setup 2 'this copy of install.ps1 names no release' 'run it from a clone, or set TRAINREADY_SOURCE to a wheel, a folder or a git URL'
}

function Read-Bundle { # returns the manager's wheel
    $again = 'copy the whole bundle again, or make another with `trainready bundle`'
    if ([IO.File]::Exists($bundle)) { Exit-Setup 2 "$bundle is a file, and -From takes only a folder" 'unpack it with `tar -xf`, then run the install.ps1 inside' }
    if (-not [IO.File]::Exists("$bundle/SHA256SUMS")) { Exit-Setup 2 "$bundle is not a bundle: it has no SHA256SUMS" $again }
    $names = foreach ($line in [IO.File]::ReadAllLines("$bundle/SHA256SUMS") -match '\S') {
        if ($line -notmatch '^([0-9a-f]{64}) [ *](?:\./)?(.+)$') { Exit-Setup 1 'SHA256SUMS is damaged in the bundle' $again }
        $sha256, $name = $Matches[1], $Matches[2]
        if (-not [IO.File]::Exists("$bundle/$name")) { Exit-Setup 1 "$name is missing from the bundle" $again }
        if ((Get-Sha256 "$bundle/$name") -ne $sha256) { Exit-Setup 1 "$name is damaged in the bundle" $again }
        $name
    }
    $wheel = @($names) -like 'wheels/trainready-*.whl'
    if (-not $wheel -or $names -notcontains "bin/uv$exe") { Exit-Setup 2 "the bundle has no bin/uv$exe or no manager: it may be for another system" $again }
    Get-FullPath "$bundle/$($wheel[0])"
}

function Invoke-Pip($Words) {
    foreach ($program in Get-Program python3, python, py) {
        $done = Invoke-Program $program ('-m', 'pip' + $Words) @{ PIP_USER = 'no'; PIP_REQUIRE_VIRTUALENV = 'no' }
        if ($done.Said -notmatch 'No module named pip') { return $done }
    }
    @{ Status = 1; Out = '' }
}

function Expand-Uv($Folder) {
    $target, $sha256 = $archives["$(if ($env:PROCESSOR_ARCHITEW6432) { $env:PROCESSOR_ARCHITEW6432 } else { $env:PROCESSOR_ARCHITECTURE })"]
    if (-not $target) { Exit-Setup 3 'this is not 64-bit Windows, and neither uv nor pip was found' 'on Linux and macOS, use install.sh' }
    $url, $zip = (Get-Mirrored "https://releases.astral.sh/github/uv/releases/download/$UV_RELEASE/uv-$target.zip"), "$Folder.zip"
    try { (New-Object Net.WebClient).DownloadFile($url, $zip) }
    catch { Exit-Setup 1 "cannot get uv, by pip or as an archive: $($_.Exception.GetBaseException().Message)" 'check the connection, or install uv; then run this again' }
    if ((Get-Sha256 $zip) -ne $sha256) { Exit-Setup 1 "uv-$target.zip arrived with the wrong hash" 'run this again, or use another mirror' }
    Add-Type -AssemblyName System.IO.Compression.FileSystem
    [IO.Compression.ZipFile]::ExtractToDirectory($zip, $Folder)
    [IO.File]::Delete($zip)
}

function Find-Uv {
    $kept = Get-FullPath "$root/bootstrap-uv/uv$exe"
    foreach ($program in @($kept) + @(Get-Program "uv$exe")) { # an older uv than 0.9 may not know a current Python
        if ((Invoke-Program $program '--version').Out -match '^uv (?!0\.[0-8]\.)') { return $program }
    }
    Write-Stderr 'Getting uv'
    $folder = Get-FullPath "$copy/uv"
    $pip = Invoke-Pip 'install', '-q', '--retries', '1', '--only-binary', ':all:', '--target', $folder, "uv>=$UV_RELEASE"
    if ($pip.Status) { Clear-Folder $folder; Expand-Uv $folder }
    $null = [IO.Directory]::CreateDirectory("$root/bootstrap-uv")
    [IO.File]::Copy(([IO.Directory]::GetFiles($folder, '*', 'AllDirectories') -match '[\\/]uv(\.exe)?$')[0], $kept, $true)
    Clear-Folder $folder
    $kept
}

function Install-Manager($Uv, $Source) {
    $variables = @{
        UV_CACHE_DIR = Get-FullPath "$root/uv-cache"; UV_PYTHON_INSTALL_DIR = Get-FullPath "$root/pythons"
        UV_PYTHON_INSTALL_MIRROR = Get-Mirrored 'https://releases.astral.sh/github/python-build-standalone/releases/download'
        UV_SYSTEM_CERTS = '1'; UV_INDEX_STRATEGY = 'unsafe-first-match'
    }
    # Of the user's settings, only those that say where packages lie and how to reach them are kept.
    $kept = 'CACHE_DIR|LINK_MODE|PYTHON_(INSTALL_.*|DOWNLOADS)' + $(if (-not $bundle) { '|.*INDEX(_URL)?|FIND_LINKS|CONFIG_FILE|HTTP_.*' })
    foreach ($name in @([Environment]::GetEnvironmentVariables().Keys) -like 'UV_*') {
        if ($name -match "^UV_($kept)$") { $variables.Remove($name) } elseif (-not $variables[$name]) { $variables[$name] = '' }
    }
    $versions, $from = ('>=3.10,<3.15', '3.12'), ('--refresh-package', 'trainready')
    if ($bundle) {
        $variables.UV_PYTHON_INSTALL_MIRROR, $variables.UV_NO_CONFIG = (Get-FileUrl "$bundle/python"), '1'
        $from = '--no-index', '--find-links', (Get-FileUrl "$bundle/wheels")
        $built = [IO.Directory]::GetFiles("$bundle/wheels") -match '-cp3(\d+)-cp3\1-' # these need their own Python
        if ($built) { $versions = $built -replace '.*-cp3(\d+)-cp3.*', '3.$1' | Select-Object -Unique }
    }
    $quietly = '--quiet', '--directory', $copy
    foreach ($version in $versions) {
        $done = Invoke-Program $Uv ($quietly + 'venv', '--allow-existing', '--no-project', '--python', $version, '.') $variables
        if (-not $done.Status) { break }
    }
    if ($done.Status) { Write-Stderr $done.Said; Exit-Setup 1 "Python $version is not installed, and could not be fetched" 'install it, then run this again' $done.Said }
    $install = $quietly + 'pip', 'install', '--link-mode', 'copy', '--python', (Get-FullPath "$copy/$python"), $Source # a loaded DLL locks its hard links too
    # From the cache alone where that is enough: quick, and it works with no network.
    if ($Source -match '@ file:|#sha256=' -and -not (Invoke-Program $Uv ($install + '--offline') $variables).Status) { return }
    Write-Stderr 'Installing the manager'
    if (-not $bundle -and -not $env:UV_INDEX_URL -and (Invoke-Pip 'config', 'list').Out -match "(?m)^[a-z:]+\.index-url='(.+)'") {
        $variables.UV_INDEX_URL = $Matches[1] # uv does not read pip's settings
    }
    $done = Invoke-Program $Uv ($install + $from) $variables
    if (-not $done.Status) { return }
    Write-Stderr $done.Said
    Exit-Setup 1 'the manager could not be installed' "check $(if ($bundle) { 'that the bundle is for this system' } else { 'the connection and TRAINREADY_SOURCE' }), then run this again" $done.Said
}

$status, $root, $unfinished, $named = 0, $null, $null, $env:TRAINREADY_HOME
try {
    $options = Read-Option $args
    if ($options.help) { $usage } else {
        if (-not $options.from -and $file -and [IO.File]::Exists("$(Split-Path $file)/bundle.json")) { $options.from = Split-Path $file }
        $bundle = $options.from
        $source = if ($bundle) { Read-Bundle } else { Find-Source }
        $data = if ($windows) { $env:LOCALAPPDATA } elseif ($env:XDG_DATA_HOME) { $env:XDG_DATA_HOME } elseif ($IsMacOS) { '~/Library/Application Support' } else { '~/.local/share' }
        $root = $env:TRAINREADY_HOME = Get-FullPath $(if ($named) { $named } else { "$data/trainready" })
        $copy = $unfinished = Get-FullPath "$root/managers/manager-$("$([Guid]::NewGuid())".Substring(0, 6))"
        try { $null = [IO.Directory]::CreateDirectory($copy) } catch { Exit-Setup 1 "cannot write to $root" $room "$_" }
        Install-Manager $(if ($bundle) { Get-FullPath "$bundle/bin/uv$exe" } else { Find-Uv }) $source
        $unfinished = $null # from here on, this copy may be the active one
        $done = Invoke-Program (Get-FullPath "$copy/$python") '-I', '-X', 'utf8', '-m', 'trainready.cli.bootstrap'
        if ($done.Status) { throw @{ Status = $done.Status; Text = $done.Said } }
        if ($done.Out -ne [IO.Path]::GetFileName($copy)) { Clear-Folder $copy }
        $words = @(foreach ($name in $switches + $valued | Where-Object { $options[$_] }) {
            if ($name -in $switches) { "--$name" }
            elseif ($name -eq 'with') { $options.with -split '[, ]' -ne '' | ForEach-Object { '--with', $_ } }
            else { "--$name", $options[$name] }
        })
        $manager = Get-FullPath "$root/managers/$($done.Out)/$python"
        $ErrorActionPreference, $PSNativeCommandUseErrorActionPreference = 'Continue', $false # progress is on stderr
        & $manager -I -X utf8 -m trainready install @words
        $status = $global:LASTEXITCODE
    }
} catch {
    $failure = if ($_.TargetObject -is [hashtable]) { $_.TargetObject } else { Get-Failure 1 "$_" "$room; then run this again" }
    Write-Stderr $failure.Text
    $status = $failure.Status
} finally {
    $env:TRAINREADY_HOME = $named
    if ($unfinished) { Clear-Folder $unfinished }
}
if ($file) { exit $status }
$global:LASTEXITCODE = $status
} @args }
