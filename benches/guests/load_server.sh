#!/bin/sh
# load_server REQUESTS PERIOD [VMM [OPTIONS]...]
#
# Has wrk make requests of nginx, in a guest if a VMM is given, first alone and then under perf record.
set -e
requests=$1 period=$2 address=127.0.0.1
shift 2
mkfifo to_server from_server
trap 'rm to_server from_server; [ $# = 0 ] || ip link delete bench0 2> /dev/null || tunctl -d bench0 > /dev/null' EXIT
if [ $# = 0 ]; then
	./serve_page "$period" < to_server > from_server &
else
	address=192.0.2.2
	ip tuntap add bench0 mode tap 2> /dev/null || tunctl -t bench0 > /dev/null
	ip address add 192.0.2.1/24 dev bench0
	ip link set bench0 up
	"$@" --net tap=bench0 --copy /bin/busybox --copy nginx --copy nginx.conf --copy serve_page --copy count_samples \
		--copy "$(which perf)" -- /bin/busybox sh serve_page "$period" $address < to_server > from_server &
fi
exec 3> to_server 4< from_server

for stage in alone profiled; do
	read -r _ <&4
	./stopwatch ./wrk --threads 1 --connections 16 --duration 1h --script requests.lua "http://$address:8080/" -- "$requests" |
		awk -v stage=$stage -F '[ =]' '{ ticks = $3 - ticks } END { print stage " ticks=" ticks }'
	echo >&3
done
cat <&4
wait
