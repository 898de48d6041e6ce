#!/usr/bin/env bash
# Puts panfrost's files from Debian's linux-source-6.1 into DIR, for `grt serve --kernel-source DIR`.
# They are GPL: keep DIR outside the repository. Needs xz, and apt's lists unless the package is installed.
set -euo pipefail

if [ $# -ne 1 ]; then
  echo "usage: $0 DIR" >&2
  exit 2
fi
folder=$1
package=linux-source-6.1
wanted=(Makefile drivers/gpu/drm/panfrost include/uapi/drm/panfrost_drm.h)

# The last of them to be put in place.
[ -f "$folder/${wanted[-1]}" ] && exit 0

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

archive() {
  if [ -f "/usr/src/$package.tar.xz" ]; then
    cat "/usr/src/$package.tar.xz"
  else
    (cd "$scratch" && apt-get download -q "$package" >&2)
    dpkg-deb --fsys-tarfile "$scratch"/*.deb | tar -xO "./usr/src/$package.tar.xz"
  fi
}

archive | xz -d -T0 | tar -x -C "$scratch" --no-same-owner "${wanted[@]/#/$package/}"
for name in "${wanted[@]}"; do
  mkdir -p "$folder/$(dirname "$name")"
  cp -rT "$scratch/$package/$name" "$folder/$name"
done
