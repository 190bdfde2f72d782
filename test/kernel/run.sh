#!/usr/bin/env bash
# Runs the lab's traffic tests on the kernel datapath: here if this kernel has the
# openvswitch module, and otherwise in QEMU on Debian's kernel.
# Usage: [PLAIT_LAB_OVS=3.5] [FLANNELD=/path/to/flanneld] [SHORT=1] [ICOUNT=1] run.sh [PATTERN]
# SHORT leaves out the tests of long.txt in QEMU. With ICOUNT, the guest's clock counts instructions as nanoseconds.
set -euo pipefail
cd "$(dirname "$0")/../.."

pattern=${1:-^TestTraffic}
suite=${SUITE:-test/e2e} # the folder that has the tests
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plait
export PATH=$PATH:/usr/sbin:/sbin:$cache/bin

# Last to first, which starts with the long ones, so that the guests below end together.
if ! tests=$(grep -ho '^func Test[A-Za-z0-9]*' "$suite"/*_test.go | cut -c6- | grep -vx TestMain | grep -E "${pattern%%/*}" | tac | xargs); then
	echo "no test matches $pattern" >&2
	exit 1
fi
test/tools.sh lab
if [[ -d /sys/module/openvswitch ]] || modinfo openvswitch >/dev/null 2>&1; then
	PLAIT_LAB_DATAPATH=system exec go test -count=1 -timeout 20m -run "$pattern" -v "./$suite"
fi
if [[ $(uname -m) != x86_64 ]]; then
	echo "this kernel has no openvswitch module, and the virtual machine is for x86-64 alone" >&2
	exit 1
fi
subtests=${pattern#"${pattern%%/*}"}
if [[ -n ${SHORT:-} ]]; then
	echo "Leaving out, for the sake of time: $(xargs <test/kernel/long.txt)"
	tests=$(xargs -n1 <<<"$tests" | grep -vxFf test/kernel/long.txt | xargs)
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
CGO_ENABLED=0 go test -c -o "$work/e2e.test" "./$suite"

# The guest's root is this machine's, read-only under an overlay. It has no network device.
mkdir -p "$work"/initrd/{bin,modules,lower,upper,root} "$work/taken"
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
export PLAIT_LAB_DATAPATH=system PLAIT_LAB_SLOW=1 PLAIT_LAB_BIN=$work/bin PLAIT_LAB_OVS=$(printf %q "${PLAIT_LAB_OVS:-}")
export FLANNELD=$(printf %q "${FLANNELD:-}") PLAIT_LAB_ICOUNT=${ICOUNT:+1}
export PLAIT_LAB_POLICY_API=$(printf %q "$(go list -m -f '{{.Dir}}' sigs.k8s.io/network-policy-api)")
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev; mount -t tmpfs run /run
mkdir -p /lib/modules; mount --bind $(printf %q "$guest")/lib/modules /lib/modules
echo guest >/proc/sys/kernel/hostname
modprobe -a openvswitch vport-vxlan vport-gre vport-geneve ip6_gre veth bridge nf_conntrack_netlink
[[ -z \$FLANNELD ]] || modprobe br_netfilter # flanneld does not start without it
# An ovs-vswitchd 3.1 that starts in a kernel's first ten seconds loses every upcall.
until (( \$(cut -d. -f1 /proc/uptime) >= 10 )); do sleep 0.5; done
cd $(printf %q "$PWD/$suite")
mount -t 9p -o trans=virtio,version=9p2000.L taken $work/taken
sleep infinity & # no program can be read once the power goes off, and init must not end
for test in $tests; do
	mkdir $work/taken/\$test 2>/dev/null || continue
	$work/e2e.test -test.v -test.timeout 15m -test.run "^\$test\$"$(printf %q "$subtests") >/run/log 2>&1 &&
		grep -q "^--- PASS: \$test " /run/log && touch $work/taken/\$test/passed
	grep -v -e '^=== ' -e '^PASS$' /run/log | tee $work/taken/\$test/log
done
echo o >/proc/sysrq-trigger
wait
END

# Emulated processors that share memory slow each other, so each core runs a guest of its own,
# which takes the tests that no other has taken. The kernel's options spare the emulator work.
options="console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off norandmaps nokaslr randomize_kstack_offset=off"
options+=" init_on_alloc=0 hardened_usercopy=off transparent_hugepage=never tsc=reliable audit=0 apparmor=0"
for _ in $(seq "$(nproc)" | head -4 | head -"$(wc -w <<<"$tests")"); do
	timeout --foreground 55m qemu-system-x86_64 -accel tcg,thread=single -cpu qemu64 -m 3072 -nic none -nodefaults -display none \
		${ICOUNT:+-icount shift=0,sleep=on} \
		-serial stdio -no-reboot -kernel "$guest/boot/vmlinuz-$version" -initrd "$work/initrd.cpio" -append "$options" \
		-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
		-virtfs "local,path=$work/taken,mount_tag=taken,security_model=none" </dev/null | grep --line-buffered '' &
done
wait

# QEMU's own status says nothing about the tests.
status=0
for test in $tests; do
	[[ -e $work/taken/$test/passed ]] && continue
	status=1
	# A test's own complaint comes before the logs of its daemons.
	echo "FAIL: $test did not pass. Its last words were:"
	sed '/: the log of .* ends:$/,$d' "$work/taken/$test/log" | tail -20 | cut -c-1000 || true
done
exit $status
