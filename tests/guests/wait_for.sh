#!/bin/sh
# wait_for COMMAND...: repeats the command until it succeeds.
until "$@" > /dev/null 2>&1; do
	usleep 10000
done
