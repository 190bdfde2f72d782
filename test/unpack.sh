#!/usr/bin/env bash
# Unpacks Debian packages into a directory, with the dependencies that this
# machine lacks, and installs nothing. Usage: unpack.sh [--alone] DIRECTORY PACKAGE...
set -euo pipefail

alone=
if [[ $1 == --alone ]]; then alone=yes && shift; fi
target=$1
shift
[[ ! -d $target ]] || exit 0
if ! command -v apt-get >/dev/null; then
	echo "tools: please unpack these Debian packages into $target: $*" >&2
	exit 1
fi
echo "tools: unpacking $* into $target" >&2
if ! apt-get download --print-uris "$@" >/dev/null 2>&1; then
	if ((EUID == 0)); then apt-get update -qq; else sudo apt-get update -qq; fi
fi
wanted=("$@")
if [[ ! $alone ]]; then
	mapfile -t wanted < <({
		printf '%s\n' "$@"
		apt-get install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" && $2 ~ /^lib/ {print $2}'
	} | sort -u)
fi
mkdir -p "$(dirname "$target")"
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
(cd "$work" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${wanted[@]}")
for deb in "$work"/*.deb; do dpkg-deb -x "$deb" "$work/root"; done
mv "$work/root" "$target"
