#!/usr/bin/env bash
# Prints the path of an archive that stands in for a Dockerfile's BASE_IMAGE, and makes it if need be.
# It is that Debian release with the Dockerfile's PACKAGES downloaded, and not yet installed.
# Usage: debian-root.sh DOCKERFILE
set -euo pipefail

release=$(sed -n 's/^ARG BASE_IMAGE=.*debian:\(.*\)-slim$/\1/p' "$1")
packages=$(sed -n 's/^ARG PACKAGES="\(.*\)"/\1/p' "$1")
roots=${XDG_CACHE_HOME:-$HOME/.cache}/plait/roots
root=$roots/${release:?$1 names no Debian release}-$(sha256sum <<<"$packages" | cut -c1-12).tar
if [[ ! -e $root ]]; then
	echo "Making a root of Debian $release for $1." >&2
	mkdir -p "$roots"
	download="apt-get install -qq --download-only --no-install-recommends $packages"
	mmdebstrap --quiet --mode=root --variant=minbase --format=tar --skip=cleanup/apt \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='force-unsafe-io' --aptopt='Acquire::Retries "0"' \
		--customize-hook="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG $download" "$release" "$root.part" >&2
	mv "$root.part" "$root"
fi
echo "$root"
