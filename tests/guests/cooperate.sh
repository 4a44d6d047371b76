#!/bin/sh
# Sends five host NMIs to a direct guest that has a PMI armed and the cooperative module loaded.
# No PMI comes meanwhile, as the guest would take an NMI that arrives with one for the PMI alone.
set -e
ready=$(mktemp -u)
mkfifo "$ready"
vmm-passthrough --kernel vmlinux --pmu mode=direct --cpus 'affinity=[0@[1]]' --stats stats.json \
	--copy /lab/modules/vpmu_guest.ko --copy branch_loop -- \
	sh -c 'insmod /lab/modules/vpmu_guest.ko && ./branch_loop && ./branch_loop 10000000000 10000000000' > "$ready" &
exec 3< "$ready"
read -r _ <&3
# From the end of the first run, whose event takes long to open, into the loop of the second.
usleep 5000
for _ in 1 2 3 4 5; do
	taskset 1 ./time_backtrace
done
kill $!
# The VMM must have ended by that signal, and not earlier by a failure of its own.
wait $! || test $? = 143
