#!/bin/sh
# Usage: need-tools.sh COMMAND...
# Installs the commands that are missing, or names them where it cannot. Those
# that distributions lack go to $TOOLS/bin, which the Makefile puts on PATH.
set -eu
tools=${TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/fastlet-egress}
PATH=$PATH:/usr/sbin:/sbin:$tools/bin
linter_version=2.12.2

# A name that starts with python3- is a module of the system's Python.
have() {
	case $1 in
	python3-grpcio) /usr/bin/python3 -c 'import grpc' 2>/dev/null ;;
	python3-*) /usr/bin/python3 -c "import ${1#python3-}" 2>/dev/null ;;
	*) command -v "$1" >/dev/null ;;
	esac
}

manager=
for candidate in dnf apt-get; do
	if have "$candidate"; then manager=$candidate; fi
done

package() {
	case $manager:$1 in
	dnf:cc) echo gcc ;;
	dnf:certutil) echo nss-tools ;;
	dnf:conntrack) echo conntrack-tools ;;
	dnf:dig) echo bind-utils ;;
	dnf:dnsmasq) echo dnsmasq ;;
	dnf:h2load) echo nghttp2 ;;
	dnf:ip) echo iproute ;;
	dnf:javac) echo java-latest-openjdk-devel ;;
	dnf:ping) echo iputils ;;
	dnf:psql) echo postgresql ;;
	dnf:shellcheck) echo ShellCheck ;;
	dnf:ssh) echo openssh-clients ;;
	*:cc) echo gcc libc6-dev ;;
	*:certutil) echo libnss3-tools ;;
	*:depmod) echo kmod ;;
	*:dig) echo bind9-dnsutils ;;
	*:dnsmasq) echo dnsmasq-base ;;
	*:h2load) echo nghttp2-client ;;
	*:ip) echo iproute2 ;;
	*:javac) echo default-jdk-headless ;;
	*:mke2fs) echo e2fsprogs ;;
	*:nft) echo nftables ;;
	*:node) echo nodejs ;;
	*:nsenter | *:setpriv | *:unshare) echo util-linux ;;
	*:ping) echo iputils-ping ;;
	*:psql) echo postgresql-client ;;
	*:qemu-system-x86_64) echo qemu-system-x86 ;;
	*:ssh) echo openssh-client ;;
	*:xz) echo xz-utils ;;
	*) echo "$1" ;;
	esac
}

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi
}

from_system() {
	case $manager in
	apt-get)
		as_root apt-get update -qq &&
			as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=120 install -qq -y --no-install-recommends "$@"
		;;
	dnf) as_root dnf install -q -y "$@" ;;
	*) false ;;
	esac
}

# from_conda COMMAND PACKAGE
from_conda() {
	prefix=$tools/${2%=*}
	[ -x "$prefix/bin/$1" ] || { have micromamba && micromamba create -q -y -p "$prefix" -c conda-forge "$2"; } || return
	ln -sf "$prefix/bin/$1" "$tools/bin/"
}

# unpack PACKAGE PATH... links programs of a Debian package into $TOOLS/bin.
# Installing these packages would start their servers, so they are only unpacked.
unpack() (
	folder=$tools/$1
	[ "$manager" = apt-get ] && mkdir -p "$folder" && cd "$folder" || exit
	apt-get download -qq "$1" 2>/dev/null || { as_root apt-get update -qq && apt-get download -qq "$1"; } || exit
	dpkg-deb -x ./*.deb . && rm ./*.deb || exit
	shift
	for path; do ln -sf "$folder/$path" "$tools/bin/"; done
)

from_elsewhere() {
	mkdir -p "$tools/bin"
	case $1 in
	etcd) from_conda etcd etcd ;;
	mitmdump) from_conda mitmdump mitmproxy ;;
	kubectl) from_conda kubectl kubernetes-client ;;
	kube*) from_conda "$1" kubernetes-server ;;
	containerd | ctr) unpack containerd usr/bin/containerd usr/bin/ctr usr/bin/containerd-shim-runc-v2 ;;
	host-local) unpack containernetworking-plugins usr/lib/cni/host-local ;;
	promtool) unpack promtool usr/bin/promtool 2>/dev/null || unpack prometheus usr/bin/promtool ;;
	golangci-lint)
		# Compiling it takes minutes.
		from_conda golangci-lint "golangci-lint=$linter_version" ||
			GOBIN=$tools/bin go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$linter_version"
		;;
	esac
}

packages=
others=
for tool; do
	have "$tool" || case $tool in
	containerd | ctr | etcd | host-local | kube* | mitmdump | promtool | golangci-lint) others="$others $tool" ;;
	*) packages="$packages $(package "$tool")" ;;
	esac
done
[ -n "$packages$others" ] || exit 0

echo "Trying to install:$packages$others" >&2
# shellcheck disable=SC2086 # $packages is a list of words
if [ -n "$packages" ] && ! from_system $packages && [ -n "$manager" ]; then
	echo "That failed. Try: sudo $manager install$packages" >&2
fi
for tool in $others; do
	have "$tool" || from_elsewhere "$tool" || true # named below
done

status=0
for tool; do
	if have "$tool"; then continue; fi
	status=1
	case $tool in
	etcd | kube*) echo "Missing: $tool. Put it or micromamba on PATH, or set KUBEBUILDER_ASSETS." >&2 ;;
	*) echo "Missing: $tool. Please put it on PATH." >&2 ;;
	esac
done
exit $status
