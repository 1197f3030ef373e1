#!/usr/bin/env bash
# Usage: guest.sh FOLDER
#
# What run.sh has each guest do, with the programs that it has built in FOLDER.
# The kernel gets its modules in three stages, so that one boot shows a kernel
# that lacks required modules, one that lacks the optional ones, and a whole one.
# TESTFLAGS, such as -test.v, goes to every test binary.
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

# These take minutes under emulation.
too_slow='TestManyPortRulesTakeFewSetsAndRules|TestSubjectCostCoversTheCompiledPolicy|TestAMillionEntries'
# These of nft's tests are slow, and ask little of the kernel that the others do not, so only the oldest kernel runs them.
oldest_only='TestARepairClosesBeforeItRefills|TestARebuildInBatches|TestUnseenChangesCostNoGap|TestGraceKeepsOnly'
[[ $(uname -r) == 5.10.* ]] || too_slow+="|$oldest_only"

failed=()
# run PACKAGE [PATTERN] runs a package's tests in its folder, as go test does.
run() {
	local started=$SECONDS result=ok
	# shellcheck disable=SC2086 # TESTFLAGS is a list of words
	(cd "$1" && "$programs/${1##*/}.test" -test.run "${2:-}" -test.parallel 2 -test.skip "$too_slow" -test.short -test.timeout 20m ${TESTFLAGS:-}) >/run/output 2>&1 || result=FAIL
	grep -q 'no tests to run' /run/output && result=FAIL
	[[ $result == ok ]] || failed+=("$1")
	if [[ $result == FAIL || ${TESTFLAGS:-} ]]; then cat /run/output; fi
	printf '%-4s  Linux %s, %s: %s (%d s)\n' "$result" "$(uname -r)" "$stage" "$1" $((SECONDS - started))
}

load() { /run/modprobe -a "$@" || exit; }

autoload=/proc/sys/kernel/modprobe
echo >$autoload

stage="without required modules"
load veth bridge br_netfilter nf_tables nft_chain_nat nft_masq # what the lab itself needs
run verify/kernels TestClosedWithoutRequiredModules

stage="without optional modules"
load nft_ct nft_redir nf_conntrack_netlink
# Debian builds the bridge family and zones into other modules, so only the setting takes them away.
export LAB_DISABLE=bridge,zones LAB_MISSING=connlimit,fib,log,numgen,reject,socket
case $(uname -r) in
5.10.*)
	load sch_ingress cls_bpf # they stand in for locked bridge ports, which came with Linux 5.18
	LAB_MISSING+=,counter,limit,objref
	;;
6.1.*)
	load nft_limit
	LAB_MISSING+=,objref
	;;
*)
	load nft_limit
	LAB_DISABLE+=,objref
	;;
esac
run verify/kernels 'TestFeatures|TestEnforces'
run verify/e2e 'TestBridgePortFlagsStandInForTheBridgeTable/pod/br_netfilter_off|TestWithoutTheBridgeFamily'

stage="with all modules"
unset LAB_DISABLE LAB_MISSING
echo /run/modprobe >$autoload # the daemon's probes must make the kernel load the rest
run verify/kernels 'TestFeatures|TestEnforces'
run nft
run verify/e2e "$core_e2e"
run verify/sidecar "$core_sidecar"
if [[ $(uname -r) == 6.12.* ]]; then
	stage="under cgroup v2"
	run verify/memory
fi
((${#failed[@]} == 0))
