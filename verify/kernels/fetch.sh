#!/usr/bin/env bash
# Usage: fetch.sh VERSION...
#
# Downloads Debian's Linux 5.10, 6.1 or 6.12 from this machine's mirror, and unpacks
# it in $TOOLS/kernels/VERSION. Nothing is installed. A kernel that is there already
# is kept, so delete its folder to get Debian's newest build.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
kernels=${TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/fastlet-egress}/kernels

die() {
	echo "fetch.sh: $*" >&2
	exit 1
}

suite_of() {
	case $1 in
	5.10) echo bullseye ;;
	6.1) echo bookworm ;;
	6.12) echo trixie ;;
	*) die "the version must be 5.10, 6.1 or 6.12, not $1" ;;
	esac
}

# mirror prints where this machine gets Debian's main archive from.
mirror() {
	local own
	own=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
	# shellcheck disable=SC2016 # apt expands these
	apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
		awk -v own="$own" '$1 == own && $2 == "main" && !seen++ { print $3 }'
}

# download SUITE FOLDER puts the suite's kernel and busybox packages in the folder.
# It has package lists of its own, so the machine's sources stay as they are.
download() (
	suite=$1 apt=$2
	uri=$(mirror)
	[[ $uri ]] || die "apt has no source for Debian's main archive"
	mkdir -p "$apt/lists/partial" "$apt/cache/archives/partial"
	cd "$apt"
	echo "deb [arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $uri $suite main" >sources.list
	options=(
		-o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$apt/lists"
		-o "Dir::Cache=$apt/cache" -o Dir::State::status=/dev/null -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3
	)
	apt-get "${options[@]}" -qq update --error-on=any
	image=$(apt-cache "${options[@]}" depends linux-image-amd64 | awk '/Depends: linux-image-/ && !seen++ { print $2 }')
	apt-get "${options[@]}" -qq download "$image" busybox-static
)

# unpack PACKAGES FOLDER makes vmlinuz and the files of the guest's initrd.
unpack() {
	local packages=$1 kernel=$2 initrd=$2/initrd modules release
	mkdir -p "$packages/linux" "$initrd"/{bin,lib/modules}
	dpkg-deb -x "$packages"/busybox-static_*.deb "$packages/busybox"
	cp "$(find "$packages/busybox" -type f -path '*bin/busybox')" "$initrd/bin/"

	# Drivers are most of the package, and the guest has almost no hardware.
	dpkg-deb --fsys-tarfile "$packages"/linux-image-*.deb |
		tar -x -C "$packages/linux" --exclude='*/kernel/sound' --exclude='*/drivers/'{gpu,media,scsi,infiniband,staging,iio,usb,net/wireless,net/ethernet}
	mv "$packages"/linux/boot/vmlinuz-* "$kernel/vmlinuz"
	[[ -e $packages/linux/lib ]] || ln -s usr/lib "$packages/linux/lib"
	modules=$(echo "$packages"/linux/lib/modules/*)
	release=${modules##*/}
	depmod -b "$packages/linux" "$release"

	# The guest gets netfilter, the lab's devices and what it boots with. The modules
	# are decompressed here, where that is quick.
	local wanted=(virtio_pci virtio_blk 9pnet_virtio 9p overlay ext4 crc32c_generic veth bridge br_netfilter dummy tun sch_ingress cls_bpf) module
	for module in "$modules"/kernel/net/{,ipv4/,ipv6/,bridge/}netfilter/nf*; do
		module=${module##*/}
		wanted+=("${module%%.*}")
	done
	mkdir "$initrd/lib/modules/$release"
	modprobe -d "$packages/linux" -S "$release" --show-depends -a "${wanted[@]}" | awk '$1 == "insmod" { print $2 }' | sort -u |
		xargs cp -t "$initrd/lib/modules/$release" "$modules"/modules.{builtin,builtin.modinfo,order}
	find "$initrd" -name '*.ko.xz' -exec xz -d {} +
	depmod -b "$initrd" "$release"
}

for version; do
	suite=$(suite_of "$version")
	[[ ! -d $kernels/$version ]] || continue
	echo "Fetching Linux $version from Debian $suite" >&2
	mkdir -p "$kernels"
	partial=$(mktemp -d "$kernels/partial.XXXXXX")
	trap 'rm -rf "$partial"' EXIT
	download "$suite" "$partial/packages"
	unpack "$partial/packages" "$partial/kernel"
	mv -T "$partial/kernel" "$kernels/$version"
	rm -rf "$partial"
done
