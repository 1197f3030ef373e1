#!/bin/busybox sh
# shellcheck shell=sh
# The first process of a guest. It mounts the machine's files read-only under a
# layer in memory, runs /job.sh there, and powers off. boot.sh puts it in the initrd.
set -e
/bin/busybox --install -s /bin
mkdir -p /proc /host /layer /new
mount -t proc proc /proc
modprobe -a virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4

mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
tar -x -f /preload.tar -C /layer/upper
rm /preload.tar
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mount -t tmpfs run /new/run
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
# Files in a tmpfs would count against the memory limit of the cgroup that wrote them.
mount -t ext4 -o nobarrier /new/dev/vda /new/var/tmp
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
echo +memory +cpu >/new/sys/fs/cgroup/cgroup.subtree_control
cp /job.sh /new/run/job.sh
mkdir -p /new/run/modules/lib
mv /lib/modules /new/run/modules/lib/

# The kernel loads modules through this script. It finds the guest's modules
# under /run/modules, whatever the machine has in /lib/modules.
printf '#!/bin/sh\nexec /sbin/modprobe -C /dev/null -d /run/modules "$@"\n' >/new/run/modprobe
chmod +x /new/run/modprobe
echo /run/modprobe >/proc/sys/kernel/modprobe
# Or a flood overflows a veth's queue, which looks like loss in the firewall.
echo 1000000 >/proc/sys/net/core/netdev_max_backlog

# The second serial port carries the job's output, and the third its exit status.
# Setting a port's mode waits until all that was written to it has been sent.
# shellcheck disable=SC2016 # the inner shell expands these
exec switch_root /new /bin/bash -c '
	stty -F /dev/ttyS1 raw -echo
	bash /run/job.sh </dev/null 2>&1 | cat >/dev/ttyS1
	echo "${PIPESTATUS[0]}" >/dev/ttyS2
	stty -F /dev/ttyS1 raw
	stty -F /dev/ttyS2 raw
	echo b >/proc/sysrq-trigger
	sleep 10'
