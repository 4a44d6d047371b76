#!/bin/sh
# export_kernel.sh RELEASE
#
# In a Debian system. Leaves in /exported what the lab needs to boot that kernel and load its KVM.
set -eu
release=$1

# The usual folders of the lab's host hold another system's libraries, so a program gets its own.
export_program() {
	own=/usr/lib/debian
	mkdir -p /exported/root$own
	install -m 644 "/sbin/$1" $(ldd "/sbin/$1" | grep -o '/[^ ]*') /exported/root$own
	chmod +x /exported/root$own/ld-*
	printf '#!/bin/sh\nexec %s "$@"\n' "$own/ld-linux-x86-64.so.2 --library-path $own $own/$1" > "/exported/root/sbin/$1"
	chmod +x "/exported/root/sbin/$1"
}

mkdir -p /exported/root/sbin
cp "/boot/vmlinuz-$release" /exported/vmlinuz
export_program modprobe
export_program sysctl
cp -r --parents "/boot/vmlinuz-$release" /etc/modprobe.d /exported/root
modprobe -S "$release" --show-depends --all kvm_intel kvm_amd | while read -r _ file _; do
	install -D -m 644 "$file" "/exported/root/usr${file#/usr}"
done
cp "/lib/modules/$release"/modules.* "/exported/root/usr/lib/modules/$release"
