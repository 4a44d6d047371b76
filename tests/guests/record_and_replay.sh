#!/bin/sh
# In a guest: has rr record two racing threads with short time slices, and replay them.
set -e
export _RR_TRACE_DIR=/tmp/traces
usr/bin/rr record --no-syscall-buffer --num-cpu-ticks=20000 ./two_threads
usr/bin/rr replay --autopilot
