# Follows docs/embedding.md outside the checkout: from a git URL of its last commit, and from
# packages. `scripts/test install` sources this. Nothing is optimised, so that it builds soon.

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/clone"
url=file://$work/clone
mkdir "$work"/{.cargo,tmp} && cd "$work"
config=$work/.cargo/config.toml
cat "$root/.cargo/config.toml" - >"$config" <<END
[profile.release]
opt-level = 0
package.tensorkiln.opt-level = 0
END
export TMPDIR=$work/tmp CARGO_TARGET_DIR=$tools/install-target CARGO_INCREMENTAL=0 KILN_CACHE=off

# expect TEXT COMMAND...
expect() {
    local output
    output=$("${@:2}")
    [[ $output == *"$1"* ]] || fail "${*:2} printed: $output"
}

# install_kiln PREFIX SOURCE...
install_kiln() {
    # In a shared target folder, `cargo install` would take an older commit's crates for fresh.
    rm -rf "$CARGO_TARGET_DIR"/release/.fingerprint/tensorkiln*
    cargo install --quiet --config "$config" --root "$1" "${@:2}"
    printf '%s\n' '%x = input name="x" : f32[4]' '%y = softmax %x' 'output "y" = %y' >graph.txt
    "$1/bin/kiln" compile graph.txt -o "$1/softmax.kiln" --target h100 --target x86-64
    expect vulkan:0 "$1/bin/kiln" lower "$1/softmax.kiln" --target h100
}

say "cargo install, from git"
install_kiln from-git --locked --git "$url" tensorkiln

say "a crate that compiles in its build.rs, and links the runtime alone"
cargo new --quiet user
sed 's/std::env::args().nth(1).*/"softmax.kiln";/' clone/examples/ahead_of_time.rs >user/build.rs
cp clone/examples/runtime_only.rs user/src/main.rs
(
    cd user
    cargo add --quiet --git "$url" tensorkiln-runtime
    cargo add --quiet --build --git "$url" tensorkiln
    expect 0.6439 cargo run --quiet --release -- softmax.kiln cpu
    expect 0.6439 cargo run --quiet --release -- ../from-git/softmax.kiln cpu
)

say "a wheel from git, in a new environment"
python3 -m venv python
python/bin/pip wheel --quiet --no-deps "git+$url#subdirectory=bindings/python"
python/bin/pip install --quiet tensorkiln-*.whl
expect "[1. 1. 1.]" python/bin/python clone/examples/graph.py

say "a C program"
clone/bindings/c/install prefix --quiet
PKG_CONFIG_PATH=prefix/lib/pkgconfig sh -c 'cc clone/examples/graph.c $(pkg-config --cflags --libs tensorkiln)'
expect 0.6439 ./a.out from-git/softmax.kiln

say "cargo install, from packaged crates"
rm -f "$CARGO_TARGET_DIR"/package/*.crate
(cd clone && cargo package --quiet --no-verify --workspace --exclude tensorkiln-c --exclude tensorkiln-python)
echo "[patch.crates-io]" >>"$config"
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do
    tar --extract --touch --file "$crate"
    folder=$(basename "$crate" .crate)
    [[ ${folder%-*} == tensorkiln ]] || echo "${folder%-*}.path = '$work/$folder'" >>"$config"
done
install_kiln from-crates --path tensorkiln-[0-9]*/
say "every way of installing works"
