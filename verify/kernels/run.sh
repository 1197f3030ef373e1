#!/usr/bin/env bash
# Usage: run.sh [VERSION...]
#
# Builds the daemon and the tests, and runs guest.sh on each of Debian's kernels.
# Run it at the top of the repository, on an amd64 Debian machine.
set -euo pipefail
here=$(dirname "$0")
versions=("$@")
(($#)) || versions=(6.12 5.10 6.1) # the longest first
programs=$(mktemp -d)
trap 'rm -rf "$programs"' EXIT

"$here/fetch.sh" "${versions[@]}" &
fetching=$!
# There is no race detector, which is far too slow under emulation.
export CGO_ENABLED=0
go build -ldflags '-s -w' -o "$programs/" ./cmd/egress
go test -c -vet=off -ldflags '-s -w' -tags kernels,memory -o "$programs/" ./nft ./verify/{e2e,sidecar,memory,kernels}
wait $fetching

# One line for each guest: the arguments of boot.sh.
for version in "${versions[@]}"; do
	printf '%q ' "$version" "$here/guest.sh" "$programs"
	if [[ $version == 6.12 ]]; then echo memory; else echo "''"; fi
done | PRELOAD=$programs xargs -L 1 -P "$(nproc)" "$here/boot.sh"
