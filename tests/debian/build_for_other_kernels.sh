#!/bin/sh
# In a fresh Debian 12 or 13, in a folder with the package. Installs that beside the kernels that
# the suite offers beyond its own, and tells which KVM each kernel then has.
set -eu
cd /checkout
export DEBIAN_FRONTEND=noninteractive
read -r _ mirror suite _ < /etc/apt/sources.list

if [ "$suite" = bookworm ]; then
	echo "deb $mirror-security $suite-security main" >> /etc/apt/sources.list
	apt-get update
	# The first two are of Linux 6.1.
	packages="linux-image-cloud-amd64 linux-headers-cloud-amd64 linux-image-6.12-cloud-amd64 linux-headers-6.12-cloud-amd64"
else
	echo "deb $mirror $suite-backports main" >> /etc/apt/sources.list
	apt-get update
	# The newest release of each series. Only this flavour has all of KVM, such as TDX.
	packages=$(for source in $(apt-cache pkgnames linux-source-7.); do
		release=$(apt-cache pkgnames "linux-headers-${source##*-}." | grep 'deb13-amd64$' | sort -V | tail -n 1)
		echo "$source $release linux-modules-${release#linux-headers-} linux-binary-${release#linux-headers-}"
	done)
fi
apt-get install -y $packages ./target/vpmu-shim-dkms.deb > log 2>&1 || { cat log; exit 1; }
cat log
sed -n 's/^error: /checked: /p' log

for release in $(ls -v /lib/modules); do
	echo "checked: $(echo "$release" | cut -d. -f1-2) $(modinfo -k "$release" -F filename kvm_intel | grep -o 'updates/dkms\|kernel/arch')"
done
# Linux 7's image package would put it there, and also make an initramfs.
test -e "/boot/vmlinuz-$release" || cp "/lib/modules/$release/vmlinuz" "/boot/vmlinuz-$release"
mkdir -p /etc/modprobe.d
printf 'options %s vpmu_max_mode=trusted vpmu_ignore_lint1=1\n' kvm_intel kvm_amd > /etc/modprobe.d/vpmu-shim.conf
sh export_kernel.sh "$release"
