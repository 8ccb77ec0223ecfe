#!/bin/sh
# Installs or updates trainready:   curl -fsSL <url>/install.sh | sh -s -- --yes
# It gets uv, installs the manager and runs `trainready install`. Only the last line acts, so a truncated download does nothing.

settings() {
    set -eu && home='' output=''       # `output` is what the last tool that may fail printed
    RELEASE_URL='' RELEASE_SHA256='' # a release stamps its wheel's address and hash here
    UV_RELEASE='0.12.5'              # this uv only installs the manager, which brings its own
    SPACE_HINT='free some space, or set TRAINREADY_HOME to a larger drive of yours'
    BUNDLE_HINT='copy the whole bundle again, or make another with "trainready bundle"'
    SOURCE_HINT='set TRAINREADY_SOURCE to a wheel, a folder or a git URL'
}

usage() { echo 'Installs or updates an LLM fine-tuning environment for this machine, and verifies it.

usage: install.sh [options]
  -y, --yes          go ahead without asking
  --force            build anew, even if nothing has changed
  --modify-path      add the folder of the launcher to your PATH
  --backend NAME     auto, rocm, cuda, xpu, mps or cpu
  --gpu N[,N]        the GPUs to use, by number or architecture
  --torch VERSION    such as 2.13 or 2.14.1+cu126
  --with NAME        add a profile, such as vllm, trl or ray; --without NAME removes one, or llama-cpp
  --name NAME        install a named environment, beside the main one
  --jupyter          register a kernel with Jupyter; --no-jupyter undoes it
  --llama-cpp PATH   your own build of llama.cpp; or source, vulkan, cpu, ...
  --venv PATH        put the environment in this new folder
  --from BUNDLE      install from a bundle (a folder or an archive), with no network
  --for NAME         build for a compute node with this GPU, such as H100; or --machine FILE, its snapshot
  --no-kernels       train without our Triton kernels; --kernels undoes it
  --json             print the result as one JSON document
  -h, --help         show this, and install nothing

TRAINREADY_HOME      where everything goes
TRAINREADY_BIN_DIR   where the trainready command goes (~/.local/bin)
TRAINREADY_SOURCE    the manager to install: a wheel, a folder or a git URL
TRAINREADY_MIRROR    a URL or folder that stands in for the hosts of vendors'; }

# Tools delete their half-written files as they fail, so under 100 MB, too little for uv and the manager, counts as full.
is_full() { printf %s "$output" | grep -qiE 'no space left|quota exceeded' || df -Pk "$home" 2>/dev/null | grep -qE ' [0-9]{1,5} +[0-9]+% '; }
stop() { printf 'error: %s\n\nhint: %s\n' "$2" "$3" >&2 && exit "$1"; } # status, cause, next step
fail() { if [ "$1" = 1 ] && is_full; then stop 1 "the disk is full: $home" "$SPACE_HINT"; else stop "$@"; fi; }
has() { command -v "$1" >/dev/null 2>&1; }
sha256() { if has sha256sum; then sha256sum "$@"; else shasum -a 256 "$@"; fi; }
absolute() { case "$1" in /*) printf %s "$1" ;; \~/*) printf %s "$HOME/${1#??}" ;; *) printf %s "$PWD/$1" ;; esac }
url() { case "$1" in *://*) printf %s "$1" ;; *) absolute "$1" | sed 's/%/%25/g; s/ /%20/g; s/,/%2C/g; s/#/%23/g; s|^|file://|' ;; esac }
mirrored() { if [ -n "${TRAINREADY_MIRROR:-}" ]; then url "${TRAINREADY_MIRROR%/}/${1#*://}"; else url "$1"; fi; }

check_arguments() {
    backend=auto bundle='' minor=''
    while [ $# -gt 0 ]; do
        option=$1
        case "$1" in --backend | --gpu | --torch | --with | --without | --name | --llama-cpp | --venv | --from | --for | --machine)
            case "${2:--}" in -*) fail 2 "$1 needs a value" 'install.sh --help' ;; *) option=$1=$2 && shift ;; esac ;;
        esac
        case "$option" in
        -h | --help) usage && exit 0 ;;
        --backend=?*) backend=$(printf %s "${option#*=}" | tr '[:upper:]' '[:lower:]') ;;
        --from=?*) bundle=$(absolute "${option#*=}") ;;
        -y | --yes | --force | --modify-path | --kernels | --no-kernels | --jupyter | --no-jupyter | --json | --gpu=?* | --torch=?* | --with=?* | --without=?* | --name=?* | --llama-cpp=?* | --venv=?* | --for=?* | --machine=?*) ;;
        *) fail 2 "unknown option $1" 'install.sh --help' ;;
        esac
        shift
    done
    case "$backend" in auto | rocm | cuda | xpu | mps | cpu) ;; *) fail 2 "unknown backend $backend" 'install.sh --help' ;; esac
}

find_source() {
    source=${TRAINREADY_SOURCE:-} pinned=yes
    if [ -z "$source" ] && [ -d "$here/src/trainready" ]; then source=$here; fi
    case "$source" in
    '') [ -n "$RELEASE_URL" ] || fail 2 'this copy of install.sh names no release' "run it from a clone, or $SOURCE_HINT"
        source="trainready @ $(mirrored "$RELEASE_URL")#sha256=$RELEASE_SHA256" ;;
    git+* | *://*.whl | *://*.whl#* | *://*.tar.gz) source="trainready @ $source" pinned=no ;;
    *://*) source="trainready @ git+$source" pinned=no ;;
    *) [ -e "$source" ] || fail 2 "TRAINREADY_SOURCE names $source, which does not exist" "$SOURCE_HINT"
        source=$(absolute "$source") ;;
    esac
}

make_home() {
    default=${HOME:-}/.local/share new=''
    [ "$(uname -s)" != Darwin ] || default="${HOME:-}/Library/Application Support"
    home=$(absolute "${TRAINREADY_HOME:-${XDG_DATA_HOME:-$default}/trainready}") && export TRAINREADY_HOME="$home"
    for name in uv-cache bootstrap-uv pythons .; do [ -e "$home/$name" ] || new="$new $name"; done
    { output=$(mkdir -p "$home/managers" 2>&1) && copy=$(mktemp -d "$home/managers/manager-XXXXXX"); } || fail 1 "cannot write to $home" "$SPACE_HINT"
    chmod go+rx "$copy" && trap discard EXIT && trap 'fail 130 interrupted "run the same command again"' INT TERM HUP
    output=$({ echo '#!/bin/sh' >"$copy/probe" && chmod +x "$copy/probe"; } 2>&1) || fail 1 "cannot write to $home" "$SPACE_HINT"
    { "$copy/probe" 2>/dev/null && rm "$copy/probe"; } || stop 1 "$home is on a drive that runs no programs (noexec)" 'set TRAINREADY_HOME to another drive'
}

discard() { # deletes this copy of the manager and, if the home is still unused, all else that this run created
    rm -rf "$copy"
    { [ ! -e "$home/.trainready" ] && rmdir "$home/managers" 2>/dev/null; } || return 0
    for name in $new; do if [ "$name" = . ]; then rmdir "$home" || :; else rm -rf "${home:?}/$name"; fi; done
}

unpack_bundle() { # only plain files and folders that stay inside, and at most 64 GiB
    case "$bundle" in
    *.zip) has unzip || fail 1 'unzip is not installed' "unpack $bundle yourself, and name its folder"
        list() { unzip -Z "$bundle" '*'; } && cat_members() { unzip -p "$bundle"; } && extract() { unzip -qo "$bundle" -d "$1"; } ;;
    *) list() { tar -tvf "$bundle"; } && cat_members() { tar -xOf "$bundle"; } && extract() { tar -xof "$bundle" -C "$1"; } ;;
    esac
    members=$(list 2>/dev/null) || fail 1 "$bundle is not a whole archive" "$BUNDLE_HINT"
    stray=$(printf '%s\n' "$members" | grep -E '^[^-d?]| -> | link to | [/\]|[ /\]\.\.([/\]|$)' | head -n 1)
    [ -z "$stray" ] || fail 2 "$bundle holds ${stray##* }, which is a link or leads outside the bundle" "$BUNDLE_HINT"
    [ "$(cat_members 2>/dev/null | head -c 68719476737 | wc -c)" -le 68719476736 ] || fail 2 "$bundle unpacks to more than 64 GiB" "$BUNDLE_HINT"
    { mkdir "$copy/bundle" && extract "$copy/bundle" </dev/null; } || fail 1 "cannot unpack $bundle" "$SPACE_HINT; or $BUNDLE_HINT"
    for folder in "$copy/bundle" "$copy/bundle"/*; do [ ! -f "$folder/SHA256SUMS" ] || break; done
}

open_bundle() {
    if [ -f "$bundle" ]; then unpack_bundle; else folder=$bundle; fi
    [ -f "$folder/SHA256SUMS" ] || fail 2 "$bundle is not a bundle: it has no SHA256SUMS" "$BUNDLE_HINT"
    output=$(cd "$folder" && export LC_ALL=C && sha256 --strict -c SHA256SUMS 2>/dev/null) || fail 1 "$(printf '%s\n' "$output" 'SHA256SUMS: FAILED' |
        sed -n 's/: FAILED open.*/ is missing from the bundle/p; s/: FAILED$/ is damaged in the bundle/p' | head -n 1)" "$BUNDLE_HINT"
    [ ! -e "$folder/bin/uv.exe" ] || fail 3 'this bundle is for Windows' 'run its install.ps1 there'
    for path in "$folder/bundle.json" "$folder/pylock.toml" "$folder/bin/uv" "$folder"/wheels/* "$folder"/wheels/trainready-*.whl; do
        printf '%s\n' "$output" | grep -qF "${path#"$folder"/}: OK" || fail 1 "${path#"$folder"/} is missing from the bundle's SHA256SUMS" "$BUNDLE_HINT"
    done
    source="trainready @ $(url "$path")" minor=$(sed -n 's/.*"python": *"\([0-9.]*\)".*/\1/p' "$folder/bundle.json") uv=$copy/uv
    { cp "$folder/bin/uv" "$uv" && chmod +x "$uv"; } || fail 1 "cannot write to $home" "$SPACE_HINT" # the bundle's drive may run no programs
    "$uv" --version >/dev/null 2>&1 || fail 3 "this bundle is not for $(uname -sm)" 'make one with "trainready bundle --for NAME"'
    unset UV_INDEX UV_DEFAULT_INDEX UV_INDEX_URL UV_EXTRA_INDEX_URL UV_FIND_LINKS
    UV_CONFIG_FILE=/dev/null UV_PYTHON_INSTALL_MIRROR=$(url "$folder/python") && export UV_CONFIG_FILE UV_PYTHON_INSTALL_MIRROR
}

uv_archive() {
    case "$(uname -s)-$(uname -m)" in
    Linux-x86_64) target=x86_64-unknown-linux-musl hash=a4742988791c9aeae68c78150d6cba762062ad2a47e53738c2779d2b596bfcdb ;;
    Linux-aarch64) target=aarch64-unknown-linux-musl hash=8767a0e77f2cd45436401b1b42bf7e9ed5a4a91a74a5305d6fe93249d0f6dbc5 ;;
    Darwin-arm64) target=aarch64-apple-darwin hash=5bb0e5fe008a773c3dbcb97ff79cd89e1241464fe9d2f986d52ad8f1b037bd62 ;;
    Darwin-x86_64) target=x86_64-apple-darwin hash=b3b2137477cf96c9686ebfb71524614cec780c673fd73e59bce099aef02e70e8 ;;
    *) fail 3 "torch is not built for $(uname -s) on $(uname -m)" 'use 64-bit Linux or macOS; on Windows, install.ps1' ;;
    esac
    link=$(mirrored "https://releases.astral.sh/github/uv/releases/download/$UV_RELEASE/uv-$target.tar.gz")
    if has curl; then curl -fsSL --retry 2 -o "$copy/uv.tar.gz" "$link"; else wget -qO "$copy/uv.tar.gz" "$link"; fi ||
        fail 1 'cannot get uv, by pip or as an archive' 'check the connection, or install uv or pip; then run this again'
    sha256 <"$copy/uv.tar.gz" | grep -q "^$hash " || fail 1 "uv-$target.tar.gz arrived with the wrong hash" 'run this again, or use another mirror'
    tar -xzf "$copy/uv.tar.gz" -C "$copy" && mv "$copy/uv-$target" "$copy/uv/bin" && rm "$copy/uv.tar.gz"
}

pip() { if python3 -m pip --version >/dev/null 2>&1; then python3 -m pip "$@"; else python -m pip "$@"; fi; }
pip_setting() { printf '%s\n' "$config" | sed -n "s/^[a-z:]*\.$1='\(.*\)'\$/\1/p" | sed 's/\\n/ /g' | head -n 1; }
find_uv() {
    uv=$home/bootstrap-uv/uv && [ -x "$uv" ] && return
    if has uv && uv --version 2>/dev/null | grep -qv '^uv 0\.[0-8]\.'; then uv=uv && return; fi # an older one may know no current Python
    echo 'Getting uv' >&2 && mkdir "$copy/uv"
    output=$(TMPDIR=$copy/uv PIP_USER=0 PIP_REQUIRE_VIRTUALENV=0 pip install -q --retries 1 --only-binary :all: --target "$copy/uv" \
        "uv>=$UV_RELEASE" 2>&1) || { rm -rf "${copy:?}/uv/bin" && uv_archive; } || fail 1 'cannot unpack uv' "$SPACE_HINT"
    { mkdir -p "$home/bootstrap-uv" && mv "$copy/uv/bin/uv" "$uv"; } || fail 1 "cannot write to $home" "$SPACE_HINT"
}

run_uv() ( # of the user's settings, only those that say where packages lie and how to reach them are kept
    for name in $(env | sed -n 's/^\(UV_[A-Z_]*\)=.*/\1/p'); do
        case $name in UV_*INDEX | UV_*INDEX_URL | UV_FIND_LINKS | UV_CONFIG_FILE | UV_CACHE_DIR | UV_HTTP_*) ;;
        UV_LINK_MODE | UV_PYTHON_INSTALL_* | UV_PYTHON_DOWNLOADS) ;; *) unset "$name" ;; esac
    done
    mirror=$(mirrored https://releases.astral.sh/github/python-build-standalone/releases/download)
    export UV_CACHE_DIR="${UV_CACHE_DIR:-$home/uv-cache}" UV_SYSTEM_CERTS=1 UV_INDEX_STRATEGY=unsafe-first-match
    export UV_PYTHON_INSTALL_DIR="${UV_PYTHON_INSTALL_DIR:-$home/pythons}" UV_PYTHON_INSTALL_MIRROR="${UV_PYTHON_INSTALL_MIRROR:-$mirror}"
    "$uv" --quiet --directory "$copy" "$@" </dev/null
)

install_manager() (
    if [ -n "$bundle" ]; then open_bundle; else find_uv; fi
    run_uv venv --allow-existing --no-project --python "${minor:->=3.10,<3.15}" . 2>/dev/null ||
        run_uv venv --allow-existing --no-project --python "${minor:-3.12}" . ||
        fail 1 "no Python ${minor:-3.10 to 3.14} is installed, and none could be had" 'install one, then run this again'
    set -- pip install --python "$copy/bin/python" "$source"
    if [ -n "$bundle" ]; then set -- "$@" --no-index --find-links "$(url "$folder/wheels")"; else
        [ "$pinned" = yes ] && run_uv "$@" --offline 2>/dev/null && return # the cache alone is quick, and needs no network
        config=$(pip config list 2>/dev/null) || config='' # uv does not read pip's settings
        index=${UV_INDEX_URL:-${PIP_INDEX_URL:-$(pip_setting index-url)}} links=${PIP_FIND_LINKS:-$(pip_setting find-links)}
        [ -z "$index" ] || export UV_INDEX_URL="$index"
        [ ! -d "$links" ] || links=$(url "$links") # a folder's name may hold spaces
        for link in $links; do # in a variable, since a login would show in a list of processes
            if [ -e "$link" ] || [ "${link#*://}" != "$link" ]; then UV_FIND_LINKS=${UV_FIND_LINKS:+$UV_FIND_LINKS,}$(url "$link") && export UV_FIND_LINKS; fi
        done
        case ${PIP_NO_INDEX:-$(pip_setting no-index)} in 1 | [Tt]rue | [Yy]es | [Oo]n) set -- "$@" --no-index ;; esac
    fi
    echo 'Installing the manager' >&2 && output=$(run_uv "$@" --refresh-package trainready 2>&1) && return
    printf '%s\n' "$output" | sed 's|://[^/ ]*@|://|g' >&2
    fail 1 'the manager could not be installed' "check ${bundle:-the connection, the settings of pip and TRAINREADY_SOURCE}, then run this again"
)

main() {
    settings && check_arguments "$@"
    case "${0##*/}" in install.sh) here=$(absolute "$(dirname "$0")") ;; *) here=/dev/null ;; esac # a piped script has no folder
    if [ -z "$bundle" ] && [ -f "$here/bundle.json" ]; then bundle=$here && set -- "$@" --from "$here"; fi
    [ -n "$bundle" ] || find_source
    make_home; install_manager
    rm -rf "${copy:?}/bundle" "$copy/uv" && trap - EXIT # from here on, this copy may be the active one, unless it is refused
    active=$("$copy/bin/python" -I -X utf8 -m trainready.cli.bootstrap </dev/null) || { status=$?; [ $status != 2 ] || discard; exit $status; }
    [ "$home/managers/$active" = "$copy" ] || rm -rf "$copy"
    exec "$home/managers/$active/bin/python" -I -X utf8 -m trainready install "$@"
}

{ main "$@"; }
