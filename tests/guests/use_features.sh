#!/bin/sh
# Takes precise samples, samples of memory, top-down metrics and offcore counts of walk_memory, into the folder "seen".
set -e
mkdir seen
quietly="--quiet --no-buildid --no-bpf-event"
perf record $quietly -o seen/cycles.data -e cycles:upp -c 1008 ./walk_memory > seen/addresses
# Both events want counter 0, and would take turns in one run.
for access in load store; do
	perf mem -t $access record -o seen/$access.data --all-user -c 1009 $quietly ./walk_memory > /dev/null
done
perf stat -o seen/counts -x , --all-user -M TopdownL1 -e ocr.demand_data_rd.any_response ./walk_memory 10 > /dev/null
