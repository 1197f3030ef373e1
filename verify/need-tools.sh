#!/bin/sh
# Usage: need-tools.sh COMMAND...
# Installs the commands that are missing, or names them where it cannot. Those
# that distributions lack go to $TOOLS/bin, which the Makefile puts on PATH.
set -eu
tools=${TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/fastlet-egress}
PATH=$PATH:/usr/sbin:/sbin:$tools/bin
linter_version=2.12.2

have() { command -v "$1" >/dev/null; }

manager=
for candidate in dnf apt-get; do
	if have "$candidate"; then manager=$candidate; fi
done

package() {
	case $manager:$1 in
	dnf:cc) echo gcc ;;
	dnf:conntrack) echo conntrack-tools ;;
	dnf:dig) echo bind-utils ;;
	dnf:dnsmasq) echo dnsmasq ;;
	dnf:ip) echo iproute ;;
	dnf:ping) echo iputils ;;
	dnf:shellcheck) echo ShellCheck ;;
	*:cc) echo gcc libc6-dev ;;
	*:dig) echo bind9-dnsutils ;;
	*:dnsmasq) echo dnsmasq-base ;;
	*:ip) echo iproute2 ;;
	*:nft) echo nftables ;;
	*:nsenter | *:setpriv) echo util-linux ;;
	*:ping) echo iputils-ping ;;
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
			as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
		;;
	dnf) as_root dnf install -q -y "$@" ;;
	*) false ;;
	esac
}

# from_conda COMMAND PACKAGE
from_conda() {
	have micromamba && micromamba create -q -y -p "$tools/$1" -c conda-forge "$2" && ln -sf "$tools/$1/bin/$1" "$tools/bin/"
}

# Installing Debian's prometheus would start a server, so it is only unpacked.
unpack_promtool() (
	[ "$manager" = apt-get ] && mkdir -p "$tools/promtool" && cd "$tools/promtool" || exit
	as_root apt-get update -qq || true # the lists may be good enough
	apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus || exit
	dpkg-deb --fsys-tarfile ./*.deb | tar -x -C "$tools/bin" --strip-components 3 ./usr/bin/promtool && rm ./*.deb
)

from_elsewhere() {
	mkdir -p "$tools/bin"
	case $1 in
	etcd) from_conda etcd etcd ;;
	kube-apiserver) from_conda kube-apiserver kubernetes-server ;;
	kubectl) from_conda kubectl kubernetes-client ;;
	promtool) unpack_promtool ;;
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
	etcd | kube-apiserver | kubectl | promtool | golangci-lint) others="$others $tool" ;;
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
	from_elsewhere "$tool" || true # named below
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
