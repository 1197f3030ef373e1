#!/bin/sh
# Profiles the daemon, kernel time included, under some rows of the benchmark:
#
#	verify/bench/profile.sh /tmp/profile -only lookups-new -duration 2s
#
# It needs root and perf. The folder gets perf.data, and two reports: self.txt
# has the time in each function, and total.txt the time with its callees.
set -eu
folder=${1:?usage: profile.sh FOLDER [FLAGS OF THE BENCHMARK]}
shift

# perf looks for the daemon's symbols under the path that it has in the lab.
export EGRESS_BIN="$folder/run/lab/bin/egress"
CGO_ENABLED=0 go build -o "$EGRESS_BIN" ./cmd/egress
CGO_ENABLED=0 go build -o "$folder/bench" ./verify/bench
perf record --quiet --no-buildid --event cpu-clock --freq 999 -g --output "$folder/perf.data" -- "$folder/bench" -columns egress "$@"

report() {
	perf report --input "$folder/perf.data" --symfs "$folder" --kallsyms /proc/kallsyms --stdio --quiet \
		--comms egress --percentage relative --sort symbol --call-graph none --percent-limit 0.2 "$@" 2>/dev/null
}
report --no-children >"$folder/self.txt"
report --children >"$folder/total.txt"
echo "The reports are $folder/self.txt and $folder/total.txt."
