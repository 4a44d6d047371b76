#!/bin/sh
# kill_in_mid_sample MODE TIMES: starts a guest that samples without pause, and kills its VMM.
set -e
pipe=$(mktemp -u)
mkfifo "$pipe"
killed=0
while [ "$killed" -lt "$2" ]; do
	vmm-passthrough --kernel sample_forever --memory size=64M --pmu "mode=$1" > "$pipe" &
	{
		read -r word
		[ "$word" = sampling ]
		usleep $((killed * 7))
		kill -KILL $!
		wait $! 2> /dev/null || [ $? = 137 ]
	} < "$pipe"
	killed=$((killed + 1))
done
echo "killed=$killed"
