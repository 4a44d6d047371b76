#!/bin/sh
# Prints what use_features has left in the folder "seen", and removes that.
cat seen/addresses
perf script -i seen/cycles.data -F ip,sym |
	awk '$2 ~ /^(multiply|.*_lines|the_.*|toss_coins)$/ { print "instruction=" $1 }' | sort -u
for access in load store; do
	perf script -i seen/$access.data -F ip,sym,addr | awk '$3 ~ /^the_/ { print "access", $1, $2 }'
done
awk -F , '$7 ~ /tma_/ { printf "tenths=%d\n", 10 * $6 } $3 ~ /^ocr/ { print "offcore=" $1 }' seen/counts
cat seen/counts >&2
rm -r seen
