#!/usr/bin/env bash
# Prints the path of a directory with the hosts' Debian 13, and makes it if need be.
# Open vSwitch is only downloaded, so that the tests install it as a user would.
set -euo pipefail

packages=systemd,systemd-sysv,dbus,sudo,iproute2,iputils-ping,git,make
download='apt-get install -qq --download-only --no-install-recommends openvswitch-switch'
root=${XDG_CACHE_HOME:-$HOME/.cache}/plait/hosts/debian-$(sha256sum <"$0" | cut -c1-12)
if [[ ! -d $root ]]; then
	echo "Making the hosts' Debian 13." >&2
	mkdir -p "${root%/*}"
	rm -rf "$root.part"
	mmdebstrap --quiet --mode=root --variant=minbase --format=directory --include="$packages" --skip=cleanup/apt \
		--dpkgopt='force-unsafe-io' --aptopt='APT::Install-Recommends "false"' \
		--customize-hook="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG $download" trixie "$root.part" >&2
	mv "$root.part" "$root"
fi
echo "$root"
