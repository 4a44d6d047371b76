#!/bin/sh
# wait_for_pmis COUNT [ROUTE]: waits until the VM on api.sock has had that many PMIs, by one route or by all.
while metrics=$(/lab/run/api GET /metrics); do
	echo "$metrics" | awk "/^vmm_pmis_total.route=.$2/ { sum += \$2 } END { exit sum < $1 }" && exit
	usleep 400
done
exit 1
