#!/usr/bin/env bash
# Makes an image of programs and the libraries that they load. It runs the first of them.
# Usage: image.sh NAME PROGRAM...
set -euo pipefail

name=$1
shift
root=$(mktemp -d "$PARTS/root.XXXXXX")
trap 'rm -rf "$root"' EXIT
mkdir -p "$root"/{usr/local/bin,tmp,lib64}
cp -L /lib64/ld-linux-x86-64.so.2 "$root/lib64/" # conda-forge's builds name it though they are static
for program; do
	cp -L "$program" "$root/usr/local/bin/"
	{ ldd "$program" 2>/dev/null || true; } | awk '$3 ~ /^\// {print $3}' | xargs -r cp -L --parents -t "$root"
done
if [[ $1 == */busybox ]]; then
	for program in $("$1" --list); do [[ $program == busybox ]] || ln -s busybox "$root/usr/local/bin/$program"; done
fi
tar -C "$root" -c . | docker import --change 'ENV PATH=/usr/local/bin' --change "CMD [\"$(basename "$1")\"]" - "$name" >/dev/null
