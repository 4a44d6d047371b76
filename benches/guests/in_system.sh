#!/bin/sh
# in_system COMMAND [FOLDER]
#
# Unpacks system.tar.gz, gives it the VMM and the stopwatch, and runs a shell command in it.
# It also sees the folder, at the same path.
set -e
root=$(mktemp -d)
mount -t tmpfs -o size=100%,mode=755 system "$root"
trap 'umount -l "$root"; rmdir "$root"' EXIT
tar -xzf system.tar.gz -C "$root"
cp "$(which vmm-passthrough)" stopwatch "$root/usr/local/bin"
for folder in /dev /proc /sys ${2:+"$2"}; do
	mkdir -p "$root$folder"
	mount -o rbind "$folder" "$root$folder"
done
PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin chroot "$root" /bin/sh -ec "$1"
