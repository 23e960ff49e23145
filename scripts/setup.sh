# Installs what is missing. `kiln` and `test` source this file.
#
# Everything but the system's packages goes into one folder, which needs no root and
# can be deleted at any time.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${KILN_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/tensorkiln-tools}
PATH=$PATH:$HOME/.cargo/bin:$tools/cmake/bin

say() { echo "==> $*" >&2; }
fail() { echo "error: $*" >&2 && exit 1; }
has() { command -v "$1" >/dev/null; }

# once FOLDER MESSAGE COMMAND...: fills FOLDER by COMMAND, unless that has been done.
once() {
    local folder=$1
    [[ -f $folder/.done ]] && return
    say "$2, in $folder"
    rm -rf "$folder" && mkdir -p "$tools"
    "${@:3}" "$folder" >&2
    echo 1 >"$folder/.done"
}

conda_create() { micromamba create --quiet --yes --channel conda-forge --prefix "$@"; }

# need_system_packages [COMMAND...]: those of any build, and these, which are named as their packages.
need_system_packages() {
    has cargo || fail "Rust 1.100 or later is needed: install it with rustup"
    local missing=() command
    has c++ || missing+=(g++)
    for command in git "$@"; do has "$command" || missing+=("$command"); done
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    ((${#missing[@]})) || return 0
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    has apt-get && has "${sudo[0]:-true}" || fail "please install: ${missing[*]}"
    say "installing ${missing[*]} with apt-get"
    "${sudo[@]}" apt-get -qq update >&2
    "${sudo[@]}" apt-get -qq install -y "${missing[@]}" >&2
}

install_cmake() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet cmake ninja
}

need_cmake() {
    cmake --version &>/dev/null || once "$tools/cmake" "installing cmake and ninja" install_cmake
}

build_shaderc() {
    need_cmake
    (cd "$root" && cargo build --locked --release -p shaderc-sys --target-dir "$1/build")
    mv "$1"/build/release/build/shaderc-sys/*/out/lib/libshaderc_combined.a "$1"
    rm -r "$1/build"
}

# This release is close to the one that shaderc-sys bundles.
install_conda_shaderc() {
    conda_create "$1" shaderc=2025.3 patchelf
    # Programs name a library by its soname, so with this one they need no search path.
    mkdir "$1/link" && cp "$1/lib/libshaderc.so" "$1/link"
    "$1/bin/patchelf" --set-soname "$1/lib/libshaderc.so.1" "$1/link/libshaderc.so"
}

# Cargo would build shaderc again for each profile and each clone. An override of its build script
# links one copy instead. A configuration that this script did not write is left alone.
need_shaderc() {
    local config=$root/.cargo/config.toml mark="# Written by scripts/setup.sh."
    if [[ -f $config && $(head -n 1 "$config") != "$mark" ]]; then
        grep -q shaderc "$config" || need_cmake
        return
    fi
    local version folder libraries
    version=$(grep -A 1 '^name = "shaderc-sys"' "$root/Cargo.lock" | tail -n 1 | cut -d '"' -f 2)
    folder=$tools/shaderc-$version
    # What links conda-forge's library runs only while it is there, so it is for checks alone.
    if [[ ${CI:-} && ! -f $folder/.done ]] && has micromamba; then
        once "$tools/shaderc-conda" "installing the shader compiler" install_conda_shaderc
        folder=$tools/shaderc-conda/link libraries='"dylib=shaderc"'
    else
        [[ -f $folder/.done ]] || rm -f "$config"
        once "$folder" "building the shader compiler, which takes some minutes" build_shaderc
        libraries='"static=shaderc_combined", "dylib=stdc++"'
    fi
    mkdir -p "$root/.cargo"
    cat >"$config" <<END
$mark
[target.$(rustc --print host-tuple).shaderc]
rustc-link-search = ['native=$folder']
rustc-link-lib = [$libraries]
END
}

# Builds the binary and exports its path as KILN.
need_kiln() {
    need_system_packages
    local features=()
    if [[ ${KILN_CPU_ONLY:-} ]]; then
        features=(--no-default-features)
    else
        need_shaderc
    fi
    # The whole workspace is named so that the tests find each dependency built with their features.
    (cd "$root" && cargo build --locked --release --workspace --bin kiln "${features[@]}" "$@")
    KILN=$(cd "$root" && cd "${CARGO_TARGET_DIR:-target}" && pwd)/release/kiln
    export KILN
}

install_python() {
    if has micromamba; then
        # PyPI's build of PyTorch brings gigabytes of CUDA with it.
        conda_create "$1" python=3.12 pip pytorch-cpu
    else
        python3 -m venv "$1"
    fi
}

install_requirements() {
    say "installing the packages of tests/requirements.txt"
    need_cmake
    # llama.cpp is built for AVX2, since its AMX code crashes when GCC 12 compiles it. Naming the
    # compilers keeps conda's Python from passing on flags that hide the system's libraries.
    local less="-DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$root/scripts/llama.cmake'"
    CC=cc CXX=c++ CMAKE_ARGS="$less -DGGML_NATIVE=OFF" \
        "$1/bin/python" -m pip install --quiet -r "$root/tests/requirements.txt" >&2
    cp "$root/tests/requirements.txt" "$1"
}

# Exports the Python of the tests as KILN_PYTHON. New requirements update it in place.
need_python() {
    if [[ ! ${KILN_PYTHON:-} ]]; then
        once "$tools/python" "installing a Python for the tests" install_python
        cmp -s {"$root/tests","$tools/python"}/requirements.txt || install_requirements "$tools/python"
    fi
    export KILN_PYTHON=${KILN_PYTHON:-$tools/python/bin/python}
}

install_conda_lavapipe() {
    conda_create "$1" 'mesa-lavapipe=26' vulkan-validation-layers libvulkan-loader
}

# Unpacks Debian's packages, with the dependencies that the system lacks, as conda lays them out.
install_debian_lavapipe() {
    has apt-get || fail "the Vulkan tests need micromamba or apt-get, or KILN_LAVAPIPE"
    mkdir -p "$1"/apt/{lists,archives}/partial
    local apt=(apt-get -qq -o "Dir::State::Lists=$1/apt/lists" -o "Dir::Cache=$1/apt" -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends \
        libvulkan1 mesa-vulkan-drivers vulkan-validationlayers
    local package
    for package in "$1"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$1"; done
    rm -rf "${1:?}"/{apt,lib}
    ln -s "usr/lib/$(uname -m)-linux-gnu" "$1/lib"
    ln -s usr/share "$1/share"
    sed -i 's|"/usr/lib/[^/]*/|"|' "$1"/share/vulkan/icd.d/lvp_icd*.json
}

# Makes lavapipe, Mesa's Vulkan driver for the CPU, the only device, under the validation layers.
need_lavapipe() {
    local prefix=${KILN_LAVAPIPE:-} source=debian
    if [[ ! $prefix ]]; then
        has micromamba && source=conda
        prefix=$tools/lavapipe-$source
        once "$prefix" "installing lavapipe and the validation layers" "install_${source}_lavapipe"
    fi
    local drivers=("$prefix"/share/vulkan/icd.d/lvp_icd*.json)
    export VK_DRIVER_FILES=${drivers[0]} VK_LAYER_PATH=$prefix/share/vulkan/explicit_layer.d
    export LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} KILN_VALIDATE=1
}
