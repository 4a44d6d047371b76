#!/bin/sh
# load_virtio COMMAND...: loads the virtio modules of Debian's cloud kernel, and runs the command.
set -e
for module in virtio_mmio virtio_blk virtio-rng failover net_failover virtio_net; do
	insmod "/lab/run/cloud-modules/$module.ko"
done
exec "$@"
