#!/bin/busybox sh
# The guest's first process. If it fails, the kernel panics and QEMU exits.
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do
	insmod "$module"
done

mkdir /host /uncovered
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount --bind /host /uncovered
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
for dir in tmp run var/tmp dev/shm; do
	mount -t tmpfs tmpfs "/host/$dir"
done
. /visible
for dir in "$@"; do
	if [ ! -d "/host$dir" ] || [ ! "/host$dir" -ef "/uncovered$dir" ]; then
		mkdir -p "/host$dir"
		mount --bind "/uncovered$dir" "/host$dir"
	fi
done

mkdir /host/run/guest
cp /bin/busybox /job /modprobe /host/run/guest/
echo /run/guest/modprobe >/host/proc/sys/kernel/modprobe
ip link set lo up
ulimit -n 65536

# The second serial port is the job's. stty waits until all output has left it.
exec switch_root /host /bin/sh -c '
	export PATH=/usr/sbin:/usr/bin:/sbin:/bin
	mount --make-rshared /
	exec 3>/dev/ttyS1
	stty -opost <&3
	sh /run/guest/job </dev/null >&3 2>&3 3>&-
	echo "job exited with $?;"
	stty -opost <&3
	stty -opost
	/run/guest/busybox poweroff -f'
