#!/usr/bin/env bash
# Puts panfrost's files from Debian's linux-source-6.1 into DIR, for `grt serve --kernel-source DIR`.
# VERSION is one that `apt-cache madison linux-source-6.1` lists. It needs a DIR of its own.
# They are GPL: keep DIR outside the repository. Needs xz, and apt's lists unless the package is installed.
set -euo pipefail

if [ $# -lt 1 ] || [ $# -gt 2 ]; then
  echo "usage: $0 DIR [VERSION]" >&2
  exit 2
fi
folder=$1
version=${2:-}
package=linux-source-6.1
wanted=(Makefile drivers/gpu/drm/panfrost include/uapi/drm/panfrost_drm.h)

# The last of them to be put in place.
[ -f "$folder/${wanted[-1]}" ] && exit 0

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

archive() {
  if [ -z "$version" ] && [ -f "/usr/src/$package.tar.xz" ]; then
    cat "/usr/src/$package.tar.xz"
  else
    (cd "$scratch" && apt-get download -q "$package${version:+=$version}" >&2)
    dpkg-deb --fsys-tarfile "$scratch"/*.deb | tar -xO "./usr/src/$package.tar.xz"
  fi
}

archive | xz -d -T0 | tar -x -C "$scratch" --no-same-owner "${wanted[@]/#/$package/}"
for name in "${wanted[@]}"; do
  mkdir -p "$folder/$(dirname "$name")"
  cp -rT "$scratch/$package/$name" "$folder/$name"
done
