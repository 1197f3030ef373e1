#!/usr/bin/env bash
# Usage: run.sh [VERSION...]
#
# Builds the daemon and the tests, and runs guest.sh on each of Debian's kernels.
# Run it at the top of the repository, on an amd64 Debian machine.
# GUESTS is how many run at once, by default one for each core. A guest has one processor.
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

printf '%s\n' "${versions[@]}" |
	PRELOAD=$programs xargs -P "${GUESTS:-$(nproc)}" -I VERSION "$here/boot.sh" VERSION env "TESTFLAGS=${TESTFLAGS:-}" "$here/guest.sh" "$programs"
