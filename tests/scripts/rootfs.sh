#!/bin/bash
# Builds the nodes' Debian system in the empty directory $1: `disk.img`, `vmlinuz` and `initrd.img` for VMs, and `tree`,
# owned by the ids from $2 up, for containers. Run it in PID and mount namespaces of its own.
set -euo pipefail
out=$1
first_id=$2
tree=$out/tree
export DEBIAN_FRONTEND=noninteractive LC_ALL=C
umask 022

# The host's first source may be a third party's. Without a Debian one, debootstrap takes its default.
# shellcheck disable=SC2016 # apt expands these
mirror=$(apt-get indextargets --format '$(ORIGIN)|$(LABEL)|$(REPO_URI)' |
    awk -F'|' '$1 == "Debian" && $2 == "Debian" && !seen++ { print $3 }')
debootstrap --variant=minbase bookworm "$tree" ${mirror:+"$mirror"}

mount -t proc -o ro proc "$tree/proc"
printf '#!/bin/sh\nexit 101\n' >"$tree/usr/sbin/policy-rc.d"
chmod +x "$tree/usr/sbin/policy-rc.d"
chroot "$tree" apt-get update
chroot "$tree" apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
    busybox-static ca-certificates cloud-init containerd containernetworking-plugins curl dbus e2fsprogs \
    initramfs-tools iproute2 iptables kmod linux-image-cloud-amd64 procps rpm runc systemd systemd-sysv udev zstd
chroot "$tree" apt-get clean
chroot "$tree" systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
    e2scrub_reap.service fstrim.timer getty.target
umount "$tree/proc"

rm -rf "$tree/usr/sbin/policy-rc.d" "$tree"/var/lib/apt/lists/* "$tree/var/lib/dbus/machine-id"
: >"$tree/etc/machine-id"
: >"$tree/etc/resolv.conf"
touch "$tree/etc/environment" "$tree/etc/cloud/cloud-init.disabled"
echo 'network: {config: disabled}' >"$tree/etc/cloud/cloud.cfg.d/90-static-network.cfg"

cp "$tree"/boot/vmlinuz-* "$out/vmlinuz"
cp "$tree"/boot/initrd.img-* "$out/initrd.img"
mkfs.ext4 -q -L root -E lazy_itable_init=0 -d "$tree" "$out/disk.img" 6G

# chown clears the set-id bits, so they are put back.
find "$tree" -type f -perm /6000 -printf '%m %p\n' >"$out/set-id"
for id in $(find "$tree" -printf '%U\n%G\n' | sort -un); do
    find "$tree" -uid "$id" -exec chown -h "$((first_id + id))" {} +
    find "$tree" -gid "$id" -exec chgrp -h "$((first_id + id))" {} +
done
while read -r mode path; do chmod "$mode" "$path"; done <"$out/set-id"
rm "$out/set-id"
