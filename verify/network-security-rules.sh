#!/usr/bin/env bash
# Proves that a Fastlet pod enforces the baseline ConfigMap. See --help.
set -uo pipefail

usage() {
	cat <<'END'
Usage: network-security-rules.sh [OPTION VALUE]...

Checks that a pod enforces the baseline rules: the files are mounted and parsed,
the kernel holds them, and live traffic obeys them. Each check prints a line.
Exit status: 0 all hold, 1 one failed, 2 wrong usage.

With no options it checks a throwaway lab, which needs Go and the repository.
For a real pod, start two sandboxes in it that have curl, with the policies
{"defaultAction":"deny"} and {"defaultAction":"allow"}, and give all of these:

  --egress-exec PREFIX    runs a command in the egress container, for example
                          "kubectl exec POD -c egress --"
  --egress-log COMMAND    prints that container's log from its start
  --deny-exec PREFIX      runs a command in the default-deny sandbox
  --deny-uid UID          that sandbox's UID
  --allow-exec PREFIX     runs a command in the default-allow sandbox
  --allow-uid UID         that sandbox's UID
  --allowed-host NAME     an HTTPS host that allow.always lists
  --control-host NAME     an HTTPS host that no rule mentions
  --internal ADDRESS      an address in deny.always that listens on 443, such as
                          the Kubernetes API's ClusterIP
  --capped HOST:PORT      a listener on a port outside the cap, at an address
                          that is not denied, so that only the cap can stop it

Optional:
  --rules-dir DIR         where the ConfigMap is mounted (/var/egress/rules)
  --silence SECONDS       how long a connection must hang to count as dropped (5)

It connects only to the hosts named here. The metadata address is looked for in
the ruleset, and never contacted.
END
}

# The baseline.
table=opensandbox-fast-sandbox
rule_files=(deny.always allow.always reachable.ports.cap)
denied_ranges=(10.0.0.0/8 172.30.0.0/24 169.254.169.254)
ports_outside_cap=(1-52 54-79 81-442 444-65535)

required=(egress-exec egress-log deny-exec deny-uid allow-exec allow-uid allowed-host control-host internal capped)
declare -A option=([rules-dir]=/var/egress/rules [silence]=5)
checks=0 failures=0

# The three ways into the pod. Nothing else knows how it is reached.
in_egress() { sh -c "${option[egress-exec]} \"\$@\"" sh "$@"; }
egress_log() { sh -c "${option[egress-log]}"; }
in_sandbox() { sh -c "${option[$1-exec]} \"\$@\"" sh "${@:2}"; }

# check DESCRIPTION COMMAND...: what the command prints explains a failure.
check() {
	local said
	checks=$((checks + 1))
	if said=$("${@:2}" 2>&1 </dev/null); then
		printf 'ok    %s\n' "$1"
	else
		failures=$((failures + 1))
		printf 'FAIL  %s\n' "$1"
		printf '%s\n' "$said" | tr -cd '[:print:]\n' | head -n 5 | sed 's/^/        /'
	fi
}

logged() {
	local log
	log=$(egress_log) || return
	grep -qF -- "$1" <<<"$log" || { echo "no log line has: $1"; return 1; }
}

# has_items TEXT ITEM...: each is a whole element of an nft listing.
has_items() {
	local words item
	words=$(tr -s ' \t,{}' '\n' <<<"$1")
	for item in "${@:2}"; do
		grep -qxF -- "$item" <<<"$words" || { echo "missing: $item"; return 1; }
	done
}

cap_in_dispatch() {
	local chain
	chain=$(in_egress nft list chain inet "$table" dispatch) || return
	# Port 0 is no port, so the first range may start at either.
	has_items "$(grep -F 'tcp dport {' <<<"${chain/ 0-/ 1-}")" "${ports_outside_cap[@]}"
}

ranges_in_deny_set() {
	local id set
	id=$(printf '%s' "${1,,}" | LC_ALL=C tr -c 'a-z0-9_' _)
	set=$(in_egress nft list set inet "$table" "subj_s_${id}_deny_v4") || return
	has_items "$set" "${denied_ranges[@]}"
}

# fetch SANDBOX TARGET OUTCOME. Only curl's exact status counts, so that a
# missing curl or a dead network cannot pass for a block.
fetch() {
	local want got=0 connect=20
	case $3 in
	answers) want=0 ;;
	unresolved) want=6 ;;
	dropped) want=28 connect=${option[silence]} ;;
	esac
	local report
	report=$(in_sandbox "$1" curl --disable --silent --show-error --insecure --noproxy '*' --output /dev/null \
		--connect-timeout "$connect" --max-time 30 --write-out '%{time_connect}' "https://$2/") || got=$?
	if [[ $got != "$want" ]]; then
		echo "curl exited with $got, not $want"
		return 1
	fi
	# A server that accepts and then says nothing times out too.
	if [[ $3 == dropped && $report == *[1-9]* ]]; then
		echo "the connection was accepted"
		return 1
	fi
}

check_pod() {
	local dir=${option[rules-dir]} file sandbox
	for file in "${rule_files[@]}"; do
		check "mounted: $file" in_egress ls -L "$dir/$file"
	done
	check "parsed: deny.always" logged "always-deny rule(s) from $dir/deny.always"
	check "parsed: allow.always" logged "always-allow rule(s) from $dir/allow.always"
	check "parsed: reachable.ports.cap" logged "loaded port floor from $dir/reachable.ports.cap"
	check "kernel: dispatch lists the ports outside the cap" cap_in_dispatch
	for sandbox in deny allow; do
		check "kernel: the default-$sandbox sandbox's deny set holds ${denied_ranges[*]}" \
			ranges_in_deny_set "${option[$sandbox-uid]}"
	done
	check "default deny: ${option[allowed-host]} answers" fetch deny "${option[allowed-host]}" answers
	check "default deny: ${option[control-host]} does not resolve" fetch deny "${option[control-host]}" unresolved
	check "default allow: ${option[control-host]} answers" fetch allow "${option[control-host]}" answers
	check "default allow: internal ${option[internal]}:443 is dropped" fetch allow "${option[internal]}:443" dropped
	check "default allow: capped ${option[capped]} is dropped" fetch allow "${option[capped]}" dropped
}

misuse() {
	printf 'network-security-rules.sh: %s\nTry --help.\n' "$1" >&2
	exit 2
}

check_lab() {
	cd "$(dirname "$0")/.." || exit 2
	if [[ ! -d verify/baseline ]] || ! command -v go >/dev/null; then
		misuse "name a pod with the options; checking a lab instead needs Go and the repository"
	fi
	verify/need-tools.sh curl nft nsenter || exit 2
	echo "No pod was named, so this checks the baseline in a throwaway lab."
	exec go run ./verify/baseline
}

read_options() {
	local name
	while (($#)); do
		case $1 in -h | --help) usage && exit ;; esac
		name=${1#--}
		[[ $1 == --?* && " ${required[*]} rules-dir silence " == *" $name "* ]] || misuse "unknown option $1"
		[[ -n ${2-} ]] || misuse "$1 needs a value"
		option[$name]=$2
		shift 2
	done
	for name in "${required[@]}"; do
		[[ -n ${option[$name]-} ]] || misuse "--$name is required"
	done
	[[ ${option[silence]} =~ ^[1-9][0-9]?$ ]] || misuse "--silence takes 1 to 99 seconds"
	[[ ${option[capped]} =~ :[0-9]+$ ]] || misuse "--capped takes HOST:PORT"
	for name in allowed-host control-host internal capped; do
		[[ ${option[$name]} != *169.254.169.254* ]] || misuse "--$name: the metadata address is never contacted"
	done
}

(($#)) || check_lab
read_options "$@"
check_pod
echo "$((checks - failures)) of $checks checks hold"
((failures == 0))
