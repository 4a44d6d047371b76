#!/bin/sh
# boot_microvm qemu|ours KERNEL
#
# Boots exercise_disk, and prints its lines and then the VMM's resident memory beyond the guest's.
set -e
megabytes=128 arguments='console=ttyS0 loglevel=1 pci=off panic=-1'
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cp exercise_disk "$folder/init"
(cd "$folder" && echo init | cpio -o -H newc > initramfs 2> /dev/null)
# QEMU loads it over the ACPI tables in the last page of memory, unless it is of whole pages.
truncate -s $((($(wc -c < "$folder/initramfs") + 4095) / 4096 * 4096)) "$folder/initramfs"
head -c 16777216 /dev/zero > "$folder/disk"

if [ "$1" = qemu ]; then
	set -- ./qemu-system-x86_64 -L . -machine microvm,pit=off,pic=off,rtc=off -accel kvm -cpu host,pmu=off \
		-m $megabytes -nodefaults -no-user-config -display none -no-reboot -serial stdio \
		-global virtio-mmio.force-legacy=false -drive "file=$folder/disk,format=raw,if=none,id=disk" \
		-device virtio-blk-device,drive=disk -kernel "$2" -initrd "$folder/initramfs" -append "$arguments"
else
	set -- vmm-passthrough --memory size=${megabytes}M --disk "path=$folder/disk" \
		--kernel "$2" --initramfs "$folder/initramfs" --cmdline "$arguments"
fi
./stopwatch "$@" < /dev/null 2> /dev/null | while read -r line; do
	echo "$line"
	[ "${line%% *}" = done ] || continue
	awk -v guest=$((megabytes * 1024)) '/^Size/ { size = $2 } /^Rss/ && size < guest { own += $2 }
		END { print "memory kib=" own }' "/proc/${line##*pid=}/smaps"
	kill "${line##*pid=}"
done
