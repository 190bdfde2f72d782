#!/usr/bin/env bash
# Prints the path of a directory with the guests' Debian 13, and makes it if need be.
set -euo pipefail

# tiny-initramfs only spares the kernel's package a heavier dependency.
packages=systemd,systemd-sysv,udev,dbus,apparmor,containerd,runc,iptables,nftables,conntrack,iproute2,kmod,procps
packages+=,iputils-ping,socat,busybox-static,linux-image-amd64,tiny-initramfs
root=${XDG_CACHE_HOME:-$HOME/.cache}/plait/vm/debian-$(sha256sum <<<"$packages" | cut -c1-12)
if [[ ! -d $root ]]; then
	echo "Making the guests' Debian 13." >&2
	mkdir -p "${root%/*}"
	rm -f "$root.tar"
	mmdebstrap --quiet --mode=root --variant=minbase --include="$packages" \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='force-unsafe-io' trixie "$root.tar" >&2
	mkdir -p "$root.part"
	tar -C "$root.part" -xf "$root.tar"
	rm "$root.tar"
	mv "$root.part" "$root"
fi
echo "$root"
