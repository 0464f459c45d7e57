# The first process of a node. When it ends, so do the node's processes, mounts and links.
set -eu
name=$1 root=$2 lab=$3 fabric=$4

hostname "$name"
ip link set lo up
mount -t sysfs sysfs /sys

if [ "$(wc -l </proc/self/cgroup)" = 1 ]; then
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	mkdir /sys/fs/cgroup/daemons
	for pid in $(cat /sys/fs/cgroup/cgroup.procs); do echo "$pid" >/sys/fs/cgroup/daemons/cgroup.procs || :; done
else
	mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
	while IFS=: read -r _ controllers _; do
		dir=/sys/fs/cgroup/${controllers#name=}
		case $controllers in
		'') mkdir "${dir}unified" && mount -t cgroup2 cgroup2 "${dir}unified" ;;
		name=*) mkdir "$dir" && mount -t cgroup -o "none,$controllers" cgroup "$dir" ;;
		*) mkdir "$dir" && mount -t cgroup -o "$controllers" cgroup "$dir" ;;
		esac
	done </proc/self/cgroup
fi

mkdir -p "$root"/{opt/cni/bin,var/lib,var/log,run/netns,run/ib-fabric,dev/pts,dev/shm} "$root$lab"
for dir in /etc /usr/libexec; do
	mkdir -p "$root$dir" "$root/work$dir"
	mount -t overlay overlay -o "lowerdir=$dir,upperdir=$root$dir,workdir=$root/work$dir" "$dir"
done
rm -rf /etc/resolv.conf /etc/hosts /etc/machine-id /etc/cni /etc/containerd
mkdir -p /etc/cni/net.d
: >/etc/resolv.conf
echo "127.0.0.1 localhost $name" >/etc/hosts
md5sum <<<"$name" | cut -c1-32 >/etc/machine-id

# The node has none of the machine's cards or disks.
cp -a /dev/{null,zero,full,random,urandom,tty,kmsg,fd,stdin,stdout,stderr} "$root/dev"
mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"

mount --bind "$lab" "$root$lab"
mount --bind "$fabric" "$root/run/ib-fabric"
for dir in /opt /var/lib /var/log /dev /run; do mount --rbind "$root$dir" "$dir"; done

# The kubelet writes these machine-wide settings, so it gets files in their place.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
	kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
	file=/run/sysctl.$(basename "${setting%=*}")
	echo "${setting#*=}" >"$file"
	mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

echo "node is up"
while :; do sleep 3600 & wait || :; done
