#!/usr/bin/env bash
# Makes what a guest boots from: vmlinuz, initrd and disk.raw. The disk has Debian, the files in
# node/, the kubelet and kube-proxy, and the images of DIRECTORY/images.tar.
# Usage: disk.sh DEBIAN DIRECTORY
set -euo pipefail
here=$(dirname "$0")
debian=$1
out=$2
root=$out/root

echo "Making the guests' disk."
# These are hard links, so a file is replaced and never written to.
cp -al "$debian" "$root"
cp -r --remove-destination "$here/node/." "$root/"
cp -L "$(command -v kubelet)" "$(command -v kube-proxy)" "$root/usr/local/bin/"
rm -f "$root"/etc/{hostname,machine-id,resolv.conf}
touch "$root"/etc/{machine-id,resolv.conf}
systemctl=(env SYSTEMD_LOG_LEVEL=err chroot "$root" systemctl --quiet)
"${systemctl[@]}" enable systemd-networkd.service test-shell.service
# These cost an emulated processor minutes. containerd loads its own AppArmor profile all the same.
"${systemctl[@]}" mask apparmor.service systemd-journal-flush.service ldconfig.service timers.target getty.target

# Unpacking the images is slow under emulation too, so the guests' containerd does it here.
unshare --net --mount --pid --fork --kill-child bash -es "$root" "$out/images.tar" <<'END'
mount --bind "$1" "$1"
mount -t proc proc "$1/proc"
mount -t tmpfs tmpfs "$1/run"
chroot "$1" containerd --log-level fatal &
timeout 60 sh -c 'until [ -S "$0/run/containerd/containerd.sock" ]; do sleep 0.1; done' "$1"
chroot "$1" ctr --namespace k8s.io images import - <"$2" >/dev/null
sandbox=$(chroot "$1" containerd config dump | sed -n 's/.*sandbox_image = "\(.*\)"/\1/p')
chroot "$1" ctr --namespace k8s.io images tag plait.test/pause:1 "$sandbox" >/dev/null
kill $!
wait
END
mke2fs -q -t ext4 -d "$root" "$out/disk.raw" 6G >/dev/null

version=$(ls "$root/usr/lib/modules")
cp "$root/boot/vmlinuz-$version" "$out/vmlinuz"
mkdir -p "$out"/initrd.d/{bin,dev,modules,root}
cp "$root/usr/bin/busybox" "$out/initrd.d/bin/"
chroot "$root" modprobe -S "$version" -a --show-depends virtio_pci virtio_blk crc32c_generic ext4 |
	awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
	name=$(basename "$module" .xz)
	xz -dc "$root/usr/${module#/}" >"$out/initrd.d/modules/$name"
	echo "$name" >>"$out/initrd.d/modules/order"
done
cat >"$out/initrd.d/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in $(cat /modules/order); do insmod "/modules/$module"; done
mount -t ext4 /dev/vda /root
exec switch_root /root /usr/lib/systemd/systemd
END
chmod +x "$out/initrd.d/init"
(cd "$out/initrd.d" && find . | cpio --quiet -o -H newc) >"$out/initrd"
rm -rf "$root" "$out/initrd.d"
