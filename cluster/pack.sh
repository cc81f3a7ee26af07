#!/bin/sh
# Lays out cluster/rootfs for the image: a Linux binary, the libraries that it loads, and the roots of trust for S3.
set -eu
here=$(dirname "$0")
binary=${1:-$here/../target/release/lockstep}
root=$here/rootfs
trust=/etc/ssl/certs/ca-certificates.crt

if [ -e "$root" ]; then
    other=$(cd "$root" && find . ! -type d ! -path ./usr/bin/lockstep ! -path ".$trust" ! -path './*lib*/*.so*' | head -n 1)
    if [ -n "$other" ]; then
        echo "$root holds $other, which this script did not put there; move it away" >&2
        exit 1
    fi
    rm -rf "$root"
fi
mkdir -p "$root/data"
install -D "$binary" "$root/usr/bin/lockstep"
for library in $(ldd "$binary" | grep -o '/[^ ]*'); do
    install -D "$library" "$root$library"
done
if [ -f "$trust" ]; then
    install -D -m 644 "$trust" "$root$trust"
fi
chmod -R go+rX "$root"
