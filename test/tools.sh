#!/usr/bin/env bash
# Installs what a make target needs and this machine lacks, and says so.
# Usage: tools.sh GROUP...   System packages come from apt, the rest goes into $cache.
set -euo pipefail

kubernetes_version=1.34.3
etcd_version=v3.6.5
golangci_version=2.12.2
releases=${KUBERNETES_RELEASES:-https://dl.k8s.io/release}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plait
export PATH=$PATH:/usr/sbin:/sbin:$cache/bin

say() { echo "tools: $*" >&2; }
have() { command -v "$1" >/dev/null || [[ -e $1 ]]; }

# packages PROGRAM[|PROGRAM]:PACKAGE... installs the package of each program that is missing.
packages() {
	local entry program found missing=() root=()
	for entry; do
		found=
		for program in $(tr '|' ' ' <<<"${entry%:*}"); do
			if have "$program"; then found=yes; fi
		done
		[[ $found ]] || missing+=("${entry##*:}")
	done
	((${#missing[@]})) || return 0
	((EUID == 0)) || root=(sudo)
	if have apt-get && have "${root[0]:-env}"; then
		say "installing with apt: ${missing[*]}"
		say "apt may start the services of these packages; the lab runs its own, so you can disable them"
		"${root[@]}" apt-get update -qq || true
		if "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null; then
			return 0
		fi
	fi
	say "please install these, named as in Debian: ${missing[*]}"
	return 1
}

# conda NAME PACKAGE[=VERSION] PROGRAM... links programs of a conda-forge package into the cache.
conda() {
	local prefix=$cache/$1 package=$2 program
	shift 2
	have micromamba || return 1
	say "installing $package from conda-forge into $prefix"
	[[ -e $prefix/bin/$1 ]] || micromamba create -y -q -p "$prefix" --override-channels -c conda-forge "$package" >/dev/null || return 1
	for program; do ln -sf "$prefix/bin/$program" "$cache/bin/"; done
}

# download URL CHECKSUM_URL FILE keeps the file only if its SHA-256 is the published one.
download() {
	local sum
	packages curl:curl || return 1
	say "downloading $1"
	if sum=$(curl -fsSL --connect-timeout 20 "$2") && curl -fsSL --connect-timeout 20 -o "$3.part" "$1"; then
		if [[ $(sha256sum <"$3.part" | cut -d' ' -f1) == "${sum%% *}" ]]; then
			chmod +x "$3.part" && mv "$3.part" "$3" && return 0
		fi
		say "the checksum of $1 is not the published one"
	fi
	rm -f "$3.part"
	return 1
}

# kubernetes PACKAGE PROGRAM... takes programs from PATH, else conda-forge, else the official release.
kubernetes() {
	local package=$1 program url missing=()
	shift
	for program; do have "$program" || missing+=("$program"); done
	((${#missing[@]})) || return 0
	conda "$package-$kubernetes_version" "$package=$kubernetes_version" "${missing[@]}" && return 0
	for program in "${missing[@]}"; do
		url=$releases/v$kubernetes_version/bin/linux/$(go env GOARCH)/$program
		if ! download "$url" "$url.sha256" "$cache/bin/$program"; then
			say "please put $program $kubernetes_version on your PATH; it is at $url"
			return 1
		fi
	done
}

# go_tool PACKAGE VERSION builds a program, once for each version.
go_tool() {
	local name dir
	name=$(basename "${1%/v[0-9]}")
	dir=$cache/$name-$2
	if [[ ! -x $dir/$name ]]; then
		say "building $name $2 into $dir"
		GOFLAGS= GOBIN=$dir go install "$1@$2"
	fi
	ln -sf "$dir/$name" "$cache/bin/"
}

# new_etcd builds the etcd that kubeadm expects. WatchList needs a newer one than Debian's.
new_etcd() {
	local dir=$cache/new-etcd
	[[ ! -x $dir/etcd ]] || return 0
	say "building etcd $etcd_version into $dir"
	mkdir -p "$dir"
	printf 'module etcd\n\ngo 1.24\n\nrequire go.etcd.io/etcd/server/v3 %s\n' $etcd_version >"$dir/go.mod"
	printf 'package main\nimport ("os"; "go.etcd.io/etcd/server/v3/etcdmain")\nfunc main() { etcdmain.Main(os.Args) }\n' >"$dir/main.go"
	CGO_ENABLED=0 go -C "$dir" build -mod=mod -ldflags '-s -w' -o etcd
}

# debian13 unpacks the Open vSwitch of Plait's image, and an nft that is newer than Debian 12's.
debian13() {
	[[ ! -d $cache/debian13 ]] || return 0
	packages /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring
	"$(dirname "$0")/debian13.sh" "$cache/debian13"
}

# unpack_promtool takes it from Prometheus's package, which would start a server if it were installed.
# Debian 13 and later have it in a package of its own.
unpack_promtool() {
	local package=prometheus
	if apt-cache policy promtool 2>/dev/null | grep -q 'Candidate: [0-9]'; then package=promtool; fi
	if "$(dirname "$0")/unpack.sh" --alone "$cache/$package" $package; then
		ln -sf "$cache/$package/usr/bin/promtool" "$cache/bin/"
	else
		conda promtool prometheus promtool
	fi
}

if [[ $(uname) != Linux && $* != lint ]]; then
	say "the lab needs Linux"
	exit 1
fi
mkdir -p "$cache/bin"
for group; do
	case $group in
	lab)
		packages ovs-vswitchd:openvswitch-switch ip:iproute2 nft:nftables ping:iputils-ping tcpdump:tcpdump
		if [[ ${PLAIT_LAB_OVS:-} == 3.5 ]]; then debian13; fi
		;;
	debian13) debian13 ;;
	api)
		packages etcd:etcd-server
		kubernetes kubernetes-server kube-apiserver kube-proxy
		;;
	test)
		packages gcc:gcc /usr/include/stdio.h:libc6-dev iptables-nft:iptables conntrack:conntrack ipset:ipset sysctl:procps curl:curl \
			'/usr/lib/cni/portmap|/usr/libexec/cni/portmap|/opt/cni/bin/portmap:containernetworking-plugins' \
			dbus-daemon:dbus
		# Installed, NetworkManager would take over this machine's network, so it is only unpacked.
		"$(dirname "$0")/unpack.sh" "$cache/network-manager" network-manager
		debian13
		;;
	promtool) have promtool || unpack_promtool ;;
	vm) packages qemu-system-x86_64:qemu-system-x86 cpio:cpio depmod:kmod xz:xz-utils ;;
	new-etcd) new_etcd ;;
	helm) have helm || conda helm kubernetes-helm helm || go_tool helm.sh/helm/v3/cmd/helm v3.19.0 ;;
	nfpm) go_tool github.com/goreleaser/nfpm/v2/cmd/nfpm v2.48.0 ;;
	zip) packages zip:zip ;;
	artifacts)
		packages mmdebstrap:mmdebstrap /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring
		go_tool sigs.k8s.io/krew/cmd/krew v0.4.3
		;;
	kind)
		packages tcpdump:tcpdump
		go_tool sigs.k8s.io/kind v0.33.0
		kubernetes kubernetes-client kubectl
		;;
	kind-offline)
		packages mmdebstrap:mmdebstrap gcc:gcc iptables:iptables nft:nftables ip:iproute2
		kubernetes kubernetes-server kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubeadm kubelet
		;;
	lint)
		[[ $("$cache/bin/golangci-lint" version --short 2>/dev/null) == "$golangci_version" ]] ||
			conda "golangci-lint-$golangci_version" "golangci-lint=$golangci_version" golangci-lint ||
			go_tool github.com/golangci/golangci-lint/v2/cmd/golangci-lint "v$golangci_version"
		have actionlint || conda actionlint actionlint actionlint || go_tool github.com/rhysd/actionlint/cmd/actionlint v1.7.7
		go_tool golang.org/x/exp/cmd/apidiff v0.0.0-20261121134650-e1094eeca1b5
		;;
	*)
		say "unknown group $group"
		exit 2
		;;
	esac
done
