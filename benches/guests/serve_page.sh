#!/bin/sh
# serve_page PERIOD [ADDRESS]
#
# Runs nginx. After a line of input it profiles nginx until the next, and prints the count of samples.
# It prints a line as it enters each of the two stages.
set -e
if [ -n "$2" ]; then
	ip address add "$2/24" dev eth0
	ip link set eth0 up
fi
grep -qs ^root: /etc/passwd || { mkdir -p /etc; echo root:x:0:0::/:/bin/sh >> /etc/passwd; }
grep -qs ^root: /etc/group || echo root:x:0: >> /etc/group
mkdir -p page
head -c 8192 /dev/zero > page/index.html

./nginx -p . -c nginx.conf -e stderr < /dev/null & server=$!
until grep -q ':1F90 0*:0* 0A' /proc/net/tcp; do sleep 0.005; done
echo serving
read -r _
perf record -o serve_page.data --quiet --no-buildid --no-bpf-event -g -e cycles:u -c "$1" -P -p $server -- \
	sh -c 'echo profiling; read -r _'
kill $server
./count_samples serve_page.data
