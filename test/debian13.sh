#!/usr/bin/env bash
# Unpacks Debian 13's Open vSwitch and nft into a directory, and installs nothing.
# Usage: debian13.sh DIRECTORY
#
# DIRECTORY/root has the packages with all their libraries. DIRECTORY/bin has a script for each program,
# which runs it with Debian 13's own loader. DIRECTORY/ovs has those of Open vSwitch alone, for PATH.
set -euo pipefail

target=$1
mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian}
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

[[ ! -d $target ]] || exit 0
if ! command -v apt-get >/dev/null; then
	echo "tools: apt-get is needed to fetch Debian 13's Open vSwitch and nft" >&2
	exit 1
fi
echo "tools: unpacking Debian 13's Open vSwitch and nft into $target" >&2
mkdir -p "$(dirname "$target")"
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT

# apt gets sources, lists and an empty package database of its own. It checks the archive's signature as always.
mkdir -p "$work"/{lists/partial,cache/archives/partial,empty,result/{root,bin,ovs}}
touch "$work/status"
echo "deb [signed-by=$keyring] $mirror trixie main" >"$work/sources.list"
apt=(
	apt-get -qq -o APT::Sandbox::User="$(id -un)" -o APT::Update::Error-Mode=any -o Acquire::Languages=none
	-o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/empty"
	-o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status" -o Dir::Cache="$work/cache"
)
"${apt[@]}" update
libraries=$("${apt[@]}" install --simulate --no-install-recommends openvswitch-switch nftables |
	awk '$1 == "Inst" && $2 ~ /^(lib|zlib)/ && $2 !~ /python/ {print $2}')
# shellcheck disable=SC2086 # one argument for each library
(cd "$work" && "${apt[@]}" download openvswitch-switch openvswitch-common nftables $libraries)
for deb in "$work"/*.deb; do dpkg-deb -x "$deb" "$work/result/root"; done

# locate NAME prints the path that an unpacked file will have in the end.
locate() {
	local path
	path=$(find "$work/result/root/usr" -type f -name "$1" -perm -u+x -printf '%P\n' -quit)
	echo "$target/root/usr/${path:?the packages have no $1}"
}

loader=$(locate 'ld-linux*.so.*')
for name in nft ovs-vswitchd ovs-vsctl ovs-ofctl ovs-appctl ovs-dpctl ovsdb-server ovsdb-tool ovsdb-client; do
	program=$(locate $name)
	cat >"$work/result/bin/$name" <<-END
		#!/bin/sh
		export OVS_PKGDATADIR=${target@Q}/root/usr/share/openvswitch
		exec ${loader@Q} --inhibit-cache --library-path $(printf %q "${loader%/*}") ${program@Q} "\$@"
	END
	chmod +x "$work/result/bin/$name"
	[[ $name == nft ]] || ln -s "../bin/$name" "$work/result/ovs/$name"
done
mv -T "$work/result" "$target"
