#!/bin/sh
# Lays out cluster/rootfs for the image: a Linux binary, the libraries that it loads, and the roots of trust for S3.
set -eu
here=$(dirname "$0")
binary=${1:-$here/../target/release/lockstep}
root=$here/rootfs

rm -rf "$root"
mkdir -p "$root/data"
install -D "$binary" "$root/usr/bin/lockstep"
for library in $(ldd "$binary" | grep -o '/[^ ]*'); do
    install -D "$library" "$root$library"
done
trust=/etc/ssl/certs/ca-certificates.crt
if [ -f "$trust" ]; then
    install -D -m 644 "$trust" "$root$trust"
fi
chmod -R go+rX "$root"
