#!/usr/bin/env bash
# Usage: boot.sh VERSION COMMAND...
#
# Runs a command as root on a kernel from fetch.sh, under qemu, and exits with its
# status, or with 125 if the guest did not finish. The guest has no network device.
# It sees this machine's files but cannot change them, and starts in the same folder.
#
#   CPUS=1       the guest's processors; more than one are slow on a busy machine
#   LIMIT=1500   seconds after which the guest is ended
#   PRELOAD      files and folders that the command uses often
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
here=$(dirname "$0")
if (($# < 2)); then
	echo "Usage: boot.sh 5.10|6.1|6.12 COMMAND..." >&2
	exit 125
fi
version=$1
shift
"$here/fetch.sh" "$version"
kernel=${TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/fastlet-egress}/kernels/$version
job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT

# with_links prints each path that it reads, and every path that its symbolic links lead through.
with_links() {
	local path target
	while read -r path; do
		for _ in 1 2 3 4 5; do
			path=$(realpath "${path%/*}/")/${path##*/}
			echo "$path"
			[[ -L $path ]] || break
			target=$(readlink "$path")
			if [[ $target == /* ]]; then path=$target; else path=${path%/*}/$target; fi
		done
	done
}

# Opening one of the machine's files takes several round trips through qemu. So
# the programs that tests run often go into the guest's memory, with their libraries.
preloaded_paths() {
	local name path
	for name in bash sh cat sleep stty nsenter modprobe ip bridge nft conntrack ping ${PRELOAD:-}; do
		if [[ $name == */* ]]; then path=$(realpath -se "$name"); else path=$(type -P "$name") || continue; fi
		echo "$path"
		[[ -d $path ]] || ldd "$path" 2>/dev/null | grep -o '/[^ ]*' || true # static programs have no libraries
	done | sort -u | with_links
	find /bin /sbin /lib /lib64 -maxdepth 0 -type l
	realpath -qe /etc/{ld.so.cache,protocols,services} || true # each is optional
}

cp -R "$kernel/initrd" "$job/"
cp "$here/init.sh" "$job/initrd/init"
preloaded_paths | sed 's|^/*||' | sort -u | tar -c -f "$job/initrd/preload.tar" -C / --hard-dereference -T -
{
	printf 'export HOME=/root TMPDIR=/var/tmp PATH=/usr/sbin:/usr/bin:/sbin:/bin\n'
	printf 'cd %q && exec' "$PWD"
	printf ' %q' "$@"
} >"$job/initrd/job.sh"
(cd "$job/initrd" && find . | bin/busybox cpio -o -H newc >../initrd.cpio 2>/dev/null)
mke2fs -q -t ext4 -O ^has_journal,^metadata_csum "$job/disk" 2G >/dev/null

# The processor is emulated, as nested KVM cannot be relied on. On a busy machine the
# guest would fail to measure its clock and fall back to a slow one, so it is told the rate.
clock=$(awk '/^cpu MHz/ { printf "tsc_early_khz=%d", $4 * 1000; exit }' /proc/cpuinfo)
# qemu translates a program anew for each address that it is loaded at, so addresses are not
# randomised. That and doing without the kernel's hardening save two fifths of the time.
quick="mitigations=off nokaslr norandmaps randomize_kstack_offset=off init_on_alloc=0 hardened_usercopy=off audit=0 apparmor=0 nowatchdog cryptomgr.notests"
((${CPUS:-1} > 1)) || quick+=" nosmp"
timeout --foreground -k 5 "${LIMIT:-1500}" qemu-system-x86_64 -accel tcg -cpu qemu64 -smp "${CPUS:-1}" -m 3G \
	-nodefaults -nic none -display none -no-reboot \
	-kernel "$kernel/vmlinuz" -initrd "$job/initrd.cpio" \
	-append "console=ttyS0 loglevel=5 panic=-1 $quick tsc=reliable $clock no_timer_check" \
	-serial "file:$job/console" -chardev stdio,id=output,signal=off -serial chardev:output -serial "file:$job/status" \
	-drive "file=$job/disk,format=raw,if=virtio,cache=unsafe" \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null || true # reported below

if [[ ! -s $job/status ]]; then
	tail -n 40 "$job/console" >&2
	echo "boot.sh: Linux $version did not finish the command" >&2
	exit 125
fi
grep -A25 -E 'BUG:|WARNING:|Oops' "$job/console" >&2 || true # most runs have none
exit "$(tr -dc 0-9 <"$job/status")"
