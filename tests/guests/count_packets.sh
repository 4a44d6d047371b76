#!/bin/sh
# Traces a command into a buffer of four pages. Prints the count of PMIs before and after, of the
# truncated pieces of the trace, and of each kind of packet that perf finds in it.
set -e
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

count_pmis() {
	awk '$1 == "PMI:" { print "pmis=" $2 }' /proc/interrupts
}

count_pmis
perf record -o "$folder/trace" --quiet --no-buildid --no-bpf-event --per-thread -m 8,4 \
	-e intel_pt/branch=0,cyc,mtc_period=0/ -- "$@"
count_pmis

perf script -i "$folder/trace" -D > "$folder/dump"
echo "truncated=$(grep -cF '[T]' "$folder/dump")"
# A packet's name comes after its offset and its bytes.
awk 'BEGIN { count["Bad"] = 0 }
     $1 == "." { count[substr($0, 63, 3)]++ }
     END { for (name in count) if (name ~ /^[A-Z][A-Za-z]+$/) print name "=" count[name] }' "$folder/dump"
