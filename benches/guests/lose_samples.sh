#!/bin/sh
# lose_samples TURNS PERF_OPTIONS FREQUENCY...
#
# Samples call_tree's instructions with call graphs, into a buffer that perf must empty while it
# competes with call_tree for the CPU. Prints a line for each frequency.
set -e
turns=$1 options=$2
shift 2
for frequency; do
	perf record $options -o lose_samples.data --quiet --no-buildid --no-bpf-event -g \
		-e instructions:u -F "$frequency" ./after_tick ./call_tree "$turns" > /dev/null
	echo "$frequency $(./count_samples lose_samples.data)"
done
rm lose_samples.data
