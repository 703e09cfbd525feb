# Sourced by the other scripts: installs Debian packages and Python environments.
set -eu
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

[ "$(id -u)" = 0 ] || { echo "This needs root. Run: sudo $0" >&2; exit 1; }

runtime=(python3-bpfcc libdw1)
test_packages=(
    binutils bpftool chromium g++ gcc gdb git golang-go iproute2 libc6-dbg libc6-dev libglib2.0-dev libjemalloc-dev
    libldap-dev libmimalloc-dev libgoogle-perftools4 libtbbmalloc2 libtcmalloc-minimal4
    lz4 musl-tools pkgconf procps redis-tools ruby
    strace util-linux valgrind xz-utils zstd
)

need_packages() {
    local package missing=()
    if ! command -v apt-get >/dev/null; then
        echo "This script needs Debian or Ubuntu. Elsewhere, see docs/install.md." >&2
        exit 1
    fi
    for package; do
        # Since Debian 13 and Ubuntu 24.04, some libraries' names end in t64.
        dpkg-query -W -f '${db:Status-Status}\n' "$package" "${package}t64" 2>/dev/null |
            grep -qx installed || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}" >&2
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# Prints the path of a Python that is new enough. PYTHON may name one that is not on PATH.
find_python() {
    local version python
    version=$(cat "$root/.python-version")
    for python in ${PYTHON:+"$PYTHON"} "python$version" python3; do
        "$python" -c "import sys; assert sys.version_info >= (${version/./,}); print(sys.executable)" \
            2>/dev/null && return
    done
    echo "memtrace needs Python $version or later. Run: sudo PYTHON=/path/to/python$version $0" >&2
    return 1
}

# make_environment FOLDER PIP-ARGUMENTS...
make_environment() {
    local folder=$1 python
    shift
    python=$(find_python)
    need_packages "${runtime[@]}"
    [ "$folder/bin/python" -ef "$python" ] || "$python" -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
}

# Puts this checkout, with the development tools, first on PATH.
use_checkout() {
    local stamp=$root/.venv/installed inputs=("$root"/{.python-version,pyproject.toml,hatch_build.py,tracer/arch/*/*.s})
    local built=("$root"/tracer/arch/*/gate.o)
    if [ ! -e "${built[0]}" ] || ! cat "${inputs[@]}" | cmp -s - "$stamp"; then
        make_environment "$root/.venv" --editable "$root[test]"
        cat "${inputs[@]}" >"$stamp"
    fi
    PATH=$root/.venv/bin:$PATH
    # As pip does for a real install. With PYTHONDONTWRITEBYTECODE, each start would compile it all.
    python -m compileall -q "$root/tracer"
}
