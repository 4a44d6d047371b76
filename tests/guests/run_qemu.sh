#!/bin/sh
# run_qemu [CPU_OPTIONS]
#
# Runs branch_loop under Debian's QEMU, which knows nothing of the shim.
set -e
root=$(mktemp -d)
mkdir "$root/bin" "$root/proc"
cp /bin/busybox /lab/bin/unthrottle-perf branch_loop "$root/bin"
cat > "$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
sh /bin/unthrottle-perf
/bin/branch_loop
reboot -f
INIT
chmod +x "$root/init"
(cd "$root" && find . | cpio -o -H newc 2> /dev/null) > qemu.cpio
# QEMU loads it over the ACPI tables in the last page of memory, unless it is of whole pages.
truncate -s $((($(wc -c < qemu.cpio) + 4095) / 4096 * 4096)) qemu.cpio

./qemu-system-x86_64 -L . -machine microvm,pit=off,pic=off,rtc=off -accel kvm -cpu "${1:-host,vmx=off,svm=off}" \
	-m 128 -nodefaults -no-user-config -display none -no-reboot -serial stdio \
	-kernel vmlinux -initrd qemu.cpio -append 'console=ttyS0 loglevel=1 pci=off reboot=t panic=-1'
