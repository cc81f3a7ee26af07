#!/bin/sh
# Builds the release archive for this system, with its checksum, and prints its path.
#
#     packaging/archive.sh [FOLDER]      # default: dist
#
# LOCKSTEP_BIN names a binary to pack in place of a new build.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:-$root/dist}"
out=$(cd "${1:-$root/dist}" && pwd)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

if [ -z "${LOCKSTEP_BIN:-}" ]; then
    cargo build --manifest-path "$root/Cargo.toml" --locked --profile dist --package lockstep
    LOCKSTEP_BIN=${CARGO_TARGET_DIR:-$root/target}/dist/lockstep
fi
name=$("$LOCKSTEP_BIN" --version | tr ' ' -)-$(uname -sm | tr 'A-Z ' 'a-z-')
top=$stage/$name

mkdir -p "$top/completions" "$top/proto/lockstep" "$top/cluster" "$top/clients/python" "$top/bench"
cp "$LOCKSTEP_BIN" "$top/lockstep"
cp -R "$root/README.md" "$root/LICENSE" "$root/CONTRIBUTING.md" "$root/docs" "$root/examples" "$top"
# The manual links to these.
for file in cluster/lockstep.service cluster/alerts.yml cluster/dashboard.json clients/python/README.md bench/README.md; do
    cp "$root/$file" "$top/$file"
done
cp -R "$root/proto/lockstep/v1" "$top/proto/lockstep"
for shell in bash zsh fish; do
    "$LOCKSTEP_BIN" completions $shell >"$top/completions/lockstep.$shell"
done

# The licences of the linked crates ask for their texts to travel with a binary.
cargo tree --manifest-path "$root/Cargo.toml" --locked --package lockstep --edges normal,no-proc-macro \
    --prefix none --format '{p} {l}' >"$stage/crates"
sed -e '/^lockstep/d' -e 's/ (\*)$//' "$stage/crates" | sort -u | while read -r crate version licence; do
    printf '\n======== %s %s: %s\n\n' "$crate" "$version" "$licence"
    find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-${version#v}" -maxdepth 2 -type f \
        \( -iname 'licen[sc]e*' -o -iname 'copying*' -o -iname 'notice*' \) ! -name '*.rs' -exec cat {} +
done >"$top/THIRD-PARTY-LICENSES"

tar -C "$stage" -czf "$out/$name.tar.gz" "$name"
cd "$out"
{ sha256sum "$name.tar.gz" 2>/dev/null || shasum -a 256 "$name.tar.gz"; } >"$name.tar.gz.sha256"
echo "$out/$name.tar.gz"
