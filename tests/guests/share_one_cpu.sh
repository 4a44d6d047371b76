#!/bin/sh
# share_one_cpu MODE
#
# Runs branch_loop at once in a passthrough VM, in an emulated one and on the host, under the NMI
# watchdog and a CPU-wide perf record, which takes the PMU back at every tick to adjust its period.
# A third VM preempts them all, every few moments.
set -e
cd "$(mktemp -d)"
cp /lab/run/branch_loop .
sysctl -qw kernel.nmi_watchdog=1
trap 'sysctl -qw kernel.nmi_watchdog=0' EXIT
mkfifo go-passthrough go-emulated ready-passthrough ready-emulated

# Each waits for the others to have booted.
in_guest() {
	name=$1 branches=$2
	shift 2
	vmm-passthrough --kernel /lab/run/vmlinux --copy branch_loop "$@" -- \
		sh -c "echo >&2; read -r _; ./branch_loop $branches 10000" \
		< "go-$name" > "$name" 2> "ready-$name"
}
in_guest passthrough 10000000 --pmu "mode=$1" --stats stats.json &
exec 3> go-passthrough 4< ready-passthrough
in_guest emulated 11000000 --pmu mode=emulated &
exec 5> go-emulated 6< ready-emulated
read -r _ <&4
read -r _ <&6

/lab/run/stress "$1" stay-masked > /dev/null &
intruder=$!
perf record --quiet --no-buildid --no-bpf-event -o perf.data -a -e cycles -F 1000 -- \
	sh -c 'echo >&3; echo >&5; ./branch_loop 12000000 10000 > host; cat <&4; cat <&6'
kill $intruder
wait
cat passthrough emulated host stats.json
