#!/bin/sh
# Usage: need-tools.sh COMMAND...
# Installs the commands that are missing, or names them where it cannot.
set -eu
PATH=$PATH:/usr/sbin:/sbin

manager=
for candidate in dnf apt-get; do
	if command -v "$candidate" >/dev/null; then manager=$candidate; fi
done

package() {
	case $manager:$1 in
	dnf:cc) echo gcc ;;
	dnf:dig) echo bind-utils ;;
	dnf:ip) echo iproute ;;
	dnf:ping) echo iputils ;;
	dnf:shellcheck) echo ShellCheck ;;
	*:cc) echo gcc libc6-dev ;;
	*:dig) echo bind9-dnsutils ;;
	*:ip) echo iproute2 ;;
	*:nft) echo nftables ;;
	*:nsenter) echo util-linux ;;
	*:ping) echo iputils-ping ;;
	*) echo "$1" ;;
	esac
}

missing=
packages=
for tool; do
	if ! command -v "$tool" >/dev/null; then
		missing="$missing $tool"
		packages="$packages $(package "$tool")"
	fi
done
[ -n "$missing" ] || exit 0

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi
}

# shellcheck disable=SC2086 # $packages is a list of words
install_packages() {
	case $manager in
	apt-get)
		as_root apt-get update -qq &&
			as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $packages
		;;
	dnf) as_root dnf install -q -y $packages ;;
	*) false ;;
	esac
}

echo "Missing:$missing. Trying to install:$packages" >&2
if ! install_packages; then
	echo "Could not install them. Please provide:$missing" >&2
	[ -z "$manager" ] || echo "	sudo $manager install$packages" >&2
	exit 1
fi
