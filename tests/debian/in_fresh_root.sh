#!/bin/sh
# in_fresh_root.sh bookworm|trixie [COMMAND]
#
# Runs a shell command as an ordinary user, in a copy of the checkout, in a fresh Debian root that
# has a C compiler and this machine's Rust and little else. The root is thrown away afterwards.
# By default the command is the README's two.
set -eu
case ${1-} in
bookworm | trixie) suite=$1 ;;
*)
	echo "usage: $0 bookworm|trixie [COMMAND]" >&2
	exit 2
	;;
esac
if ! command -v mmdebstrap > /dev/null; then
	printf 'error: making a Debian root needs mmdebstrap\n  try: sudo apt-get install mmdebstrap uidmap\n' >&2
	exit 1
fi

cd "$(dirname "$0")/../.."
staging=$(mktemp -d)
trap 'rm -r "$staging"' EXIT
git ls-files -z --cached --others --exclude-standard |
	tar -cf "$staging/checkout.tar" --null --files-from=- --ignore-failed-read
tar -cf "$staging/rust.tar" -C "$(rustc --print sysroot)" bin lib
printf '%s\n' "${2-cargo xtask demo && cargo xtask test}" > "$staging/command"

# The root reaches the registries as this machine does. Its mirror comes from its own apt sources.
cat > "$staging/enter" <<'ENTER'
set -eu
rm /usr/bin/dpkg* /usr/bin/perl*
for program in apt-get curl gpg make sudo xz; do
	if command -v $program; then exit 1; fi
done
echo user:x:1000:1000::/home/user:/bin/sh >> /etc/passwd
chown -R 1000:1000 /home/user
cd /home/user/checkout
exec setpriv --reuid=1000 --regid=1000 --clear-groups --no-new-privs \
	env -i HOME=/home/user PATH=/opt/rust/bin:/usr/bin:/bin \
	${http_proxy:+"http_proxy=$http_proxy"} ${https_proxy:+"https_proxy=$https_proxy"} sh /command
ENTER

# The lab needs pseudo-terminals, and mmdebstrap's belong to another user.
cat > "$staging/start" <<'START'
set -eu
mount -t devpts -o ptmxmode=666 devpts "$1/dev/pts"
chmod 644 "$1/command"
exec chroot "$1" sh /enter
START

cd "$staging"
mmdebstrap --mode=unshare --variant=essential --include=gcc,libc6-dev --format=null \
	--customize-hook='mkdir -p "$1/opt/rust" "$1/home/user/checkout" "$1/etc/ssl/certs"' \
	--customize-hook='tar-in rust.tar /opt/rust' \
	--customize-hook='tar-in checkout.tar /home/user/checkout' \
	--customize-hook='copy-in command enter /' \
	--customize-hook='upload /etc/hosts /etc/hosts' \
	--customize-hook='upload /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt' \
	--customize-hook='upload start /start' \
	--customize-hook='unshare --mount sh "$1/start" "$1"' \
	"$suite" - ${LAB_DEBIAN_MIRROR:+"$LAB_DEBIAN_MIRROR"}
