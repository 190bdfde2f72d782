#!/usr/bin/env bash
# Runs the lab's traffic tests on the kernel datapath: here if this kernel has the
# openvswitch module, and otherwise in QEMU on Debian's kernel.
# Usage: run.sh [PATTERN]
set -euo pipefail
cd "$(dirname "$0")/../.."

pattern=${1:-^TestTraffic}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plait
export PATH=$PATH:/usr/sbin:/sbin:$cache/bin

if [[ -d /sys/module/openvswitch ]] || modinfo openvswitch >/dev/null 2>&1; then
	PLAIT_LAB_DATAPATH=system exec go test -count=1 -timeout 20m -run "$pattern" -v ./test/e2e
fi
if [[ $(uname -m) != x86_64 ]]; then
	echo "this kernel has no openvswitch module, and the virtual machine is for x86-64 alone" >&2
	exit 1
fi
echo "This kernel has no openvswitch module, so the tests run in QEMU."
test/tools.sh vm
guest=$cache/guest
if [[ ! -d $guest ]]; then
	image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
	test/unpack.sh --alone "$guest" "${image:?apt knows no linux-image-amd64}" busybox-static
fi
[[ -e $guest/lib ]] || ln -s usr/lib "$guest/lib"
version=$(ls "$guest/lib/modules")
[[ -e $guest/lib/modules/$version/modules.dep ]] || depmod -b "$guest" "$version"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
CGO_ENABLED=0 go build -o "$work/bin/" ./cmd/...
CGO_ENABLED=0 go test -c -o "$work/e2e.test" ./test/e2e

# The guest's root is this machine's, read-only under an overlay. It has no network device.
mkdir -p "$work"/initrd/{bin,modules,lower,upper,root}
cp "$(find "$guest" -type f -path '*/bin/busybox')" "$work/initrd/bin/"
modprobe -d "$guest" -S "$version" -a --show-depends virtio_pci 9pnet_virtio 9p overlay |
	awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
	cp "$module" "$work/initrd/modules/"
	basename "$module" >>"$work/initrd/modules/order"
done
cat >"$work/initrd/init" <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in \$(cat /modules/order); do insmod /modules/\$module; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /lower
mount -t tmpfs tmpfs /upper
mkdir /upper/files /upper/work
mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work overlay /root
exec switch_root /root /bin/bash $work/guest.sh
END
chmod +x "$work/initrd/init"
(cd "$work/initrd" && find . | cpio --quiet -o -H newc) >"$work/initrd.cpio"

cat >"$work/guest.sh" <<END
export PATH=$(printf %q "$PATH") HOME=$(printf %q "$HOME") XDG_CACHE_HOME=$(printf %q "${cache%/*}")
export PLAIT_LAB_DATAPATH=system PLAIT_LAB_SLOW=1 PLAIT_LAB_BIN=$work/bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev; mount -t tmpfs run /run
mkdir -p /lib/modules; mount --bind $(printf %q "$guest")/lib/modules /lib/modules
echo guest >/proc/sys/kernel/hostname
modprobe -a openvswitch vport-vxlan vport-gre vport-geneve ip6_gre veth bridge nf_conntrack_netlink
# An ovs-vswitchd 3.1 that starts in a kernel's first ten seconds loses every upcall.
until (( \$(cut -d. -f1 /proc/uptime) >= 10 )); do sleep 0.5; done
cd $(printf %q "$PWD")/test/e2e
$work/e2e.test -test.v -test.timeout 28m -test.parallel 2 -test.run $(printf %q "$pattern") 2>&1 | grep --line-buffered -v '^=== '
echo "guest status: \${PIPESTATUS[0]}"
echo o >/proc/sysrq-trigger
sleep 60
END

timeout 30m qemu-system-x86_64 -accel tcg,thread=multi -cpu qemu64 -smp 2 -m 4096 -nic none -nodefaults -display none \
	-serial stdio -no-reboot -kernel "$guest/boot/vmlinuz-$version" -initrd "$work/initrd.cpio" \
	-append "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off" \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null | tee "$work/console"
# QEMU's own status says nothing about the tests, and a pattern that matches none passes.
grep -q '^guest status: 0' "$work/console" && grep -q '^--- PASS' "$work/console"
