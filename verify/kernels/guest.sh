#!/usr/bin/env bash
# Usage: guest.sh FOLDER [memory]
#
# What run.sh has each guest do, with the programs that it has built in FOLDER.
# The kernel gets its modules in three stages, so that one boot shows a kernel
# that lacks required modules, one that lacks the optional ones, and a whole one.
set -uo pipefail
programs=$1
[[ -x /run/modprobe ]] || {
	echo "guest.sh loads modules and changes kernel settings, so only boot.sh may run it" >&2
	exit 2
}
export CI=true EGRESS_BIN=$programs/egress LAB_PATIENCE=2m

# These end-to-end tests cover what depends most on the kernel, and take little time under emulation.
core_e2e='TestVerdictTable/br_netfilter_on|TestForgedSourcesGetNowhere/br_netfilter_off|TestSiblingsCannotReachEachOther/br_netfilter_off'
core_e2e+='|TestNobodyTakesOverASiblingsARPOrMAC|TestPolicyChangeAndOpenFlows|TestChangeKeepsExactlyTheLeasesStillAllowed|TestNobodyNoticesAKill'
core_sidecar='TestVerdicts/IPv6|TestProxyMode/IPv4'

failed=()
# run PACKAGE [PATTERN] runs a package's tests in its folder, as go test does.
run() {
	local started=$SECONDS result=ok
	(cd "$1" && "$programs/${1##*/}.test" -test.run "${2:-}" -test.parallel 2 -test.timeout 20m) >/run/output 2>&1 || result=FAIL
	grep -q 'no tests to run' /run/output && result=FAIL
	if [[ $result == FAIL ]]; then
		failed+=("$1")
		cat /run/output
	fi
	printf '%-4s  Linux %s, %s: %s (%d s)\n' "$result" "$(uname -r)" "$stage" "$1" $((SECONDS - started))
}

# load MODULE... skips those that this kernel has merged into another.
load() { /run/modprobe -q -a "$@"; }

autoload=/proc/sys/kernel/modprobe
echo >$autoload

stage="without required modules"
load veth bridge br_netfilter nf_tables nft_chain_nat nft_masq # what the lab itself needs
run verify/kernels TestClosedWithoutRequiredModules

stage="without optional modules"
load nft_ct nft_redir nft_nat nft_limit nft_counter nf_conntrack_netlink
# Debian builds the bridge family and zones into other modules, and objref too since 6.12.
export LAB_DISABLE=bridge,zones LAB_MISSING=connlimit,fib,log,numgen,reject
if [[ $(uname -r) == 6.12.* ]]; then LAB_DISABLE+=,objref; else LAB_MISSING+=,objref; fi
run verify/kernels 'TestFeatures|TestEnforces'
run verify/e2e 'TestForgedSourcesGetNowhere/br_netfilter_off|TestSiblingsCannotReachEachOther/br_netfilter_off'

stage="with all modules"
unset LAB_DISABLE LAB_MISSING
echo /run/modprobe >$autoload # the daemon's probes must make the kernel load the rest
run verify/kernels 'TestFeatures|TestEnforces'
run nft
run verify/e2e "$core_e2e"
run verify/sidecar "$core_sidecar"
if [[ ${2:-} == memory ]]; then
	stage="under cgroup v2"
	run verify/memory
fi
((${#failed[@]} == 0))
