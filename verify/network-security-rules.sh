#!/usr/bin/env bash
# Proves that Fastlet pods enforce the operator's rules. See --help.
set -uo pipefail

usage() {
	cat <<'END'
Usage: network-security-rules.sh [OPTION VALUE]...

Checks that pods have loaded the operator's rules, that the kernel holds them,
and that live traffic obeys them. Each check prints a line.
Exit status: 0 all hold, 1 one failed, 2 wrong usage.

With no options it checks a throwaway lab, which needs Go and the repository.

EVERY POD OF A POOL, against what the ConfigMap holds:
  --pool NAME             the SandboxPool
  --namespace NAME        its namespace (opensandbox-dataplane)
  --configmap LIST        [NAMESPACE/]NAME, comma-separated, in the pods' order
                          (egress-network-security-rules)
  --kubectl COMMAND       for example "kubectl --context prod" (kubectl)
  --wait SECONDS          how long pods may take to start, or to load an edit (0)
  --sandbox-exec PREFIX   runs a command in the sandbox that $SANDBOX,
                          $SANDBOX_NAMESPACE, $SANDBOX_UID and $POD describe.
                          It turns on the live checks, in each Sandbox labelled
                          egress-probe=deny or egress-probe=allow, and needs
                          --control-host. The other targets are optional.

ONE POD, against the rules that it was given. The first six and --control-host
are required:
  --egress-exec PREFIX    runs a command in the egress container, for example
                          "kubectl exec POD -c egress --"
  --egress-log COMMAND    prints that container's log from its start
  --deny-exec PREFIX      runs a command in the default-deny sandbox
  --deny-uid UID          that sandbox's UID
  --allow-exec PREFIX     runs a command in the default-allow sandbox
  --allow-uid UID         that sandbox's UID
  --rules-dir DIR         where the rules are mounted (/var/egress/rules)
  --kubectl COMMAND       for a pod that watches the API: reads its ConfigMaps
  --configmap LIST        those ConfigMaps, if not as the pod itself names them

TARGETS of the live checks, whose sandboxes have curl and the policy
{"defaultAction":"deny"} or {"defaultAction":"allow"}:
  --allowed-host NAME     an HTTPS host that allow.always lists
  --control-host NAME     an HTTPS host that no rule mentions
  --internal ADDRESS      an address in deny.always that listens on 443, such as
                          the Kubernetes API's ClusterIP
  --capped HOST:PORT      a listener on a port outside the cap, at an address
                          that is not denied, so that only the cap can stop it
  --silence SECONDS       optional: how long a connection must hang to count as
                          dropped (5)

It connects only to the hosts named here. The metadata address is looked for in
the ruleset, and never contacted.
END
}

table=opensandbox-fast-sandbox
metadata_address=169.254.169.254
# egress repeats this many ranges in each sandbox's deny set, and lists this many in dispatch.
max_repeated_ranges=64 max_listed_port_ranges=500
# The KiB that nft may take in the container to list a set.
nft_memory=16384

targets=(allowed-host control-host internal capped)
pod_options=(egress-exec egress-log deny-exec deny-uid allow-exec allow-uid)
pool_options=(pool namespace configmap kubectl wait sandbox-exec)
declare -A option=(
	[rules-dir]=/var/egress/rules [silence]=5
	[namespace]=opensandbox-dataplane [kubectl]=kubectl [wait]=0
)
checks=0 failures=0

# The ways into the cluster and the pod. Nothing else knows how they are reached.
with_prefix() { sh -c "$1 \"\$@\"" sh "${@:2}"; }
kube() { with_prefix "${option[kubectl]}" "$@"; }
egress_log() { sh -c "${option[egress-log]}"; }
in_sandbox() { with_prefix "${option[sandbox-exec]-${option[$1-exec]}}" "${@:2}"; }
in_egress() {
	if [[ -n ${option[pool]-} ]]; then
		kube exec --namespace "${option[namespace]}" "$POD" --container egress -- "$@"
	else
		with_prefix "${option[egress-exec]}" "$@"
	fi
}

# check DESCRIPTION COMMAND...: what the command prints explains a failure.
check() {
	local output
	checks=$((checks + 1))
	if output=$("${@:2}" 2>&1 </dev/null); then
		printf 'ok    %s\n' "$1"
	else
		failures=$((failures + 1))
		printf 'FAIL  %s\n' "$1"
		printf '%s\n' "$output" | tr -cd '[:print:]\n' | head -n 5 | sed 's/^/        /'
	fi
}

give_up() {
	echo "FAIL  $1"
	exit 1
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
	# Under "deny.action: reject" a refusal is right too. Past the rate limit for refusals, egress drops.
	if [[ $3 == dropped && $got == 7 ]] && entries deny.action | grep -ix reject >/dev/null; then
		return
	fi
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

# check_traffic POLICY [LABEL] tries the targets that were given.
check_traffic() {
	local label="${2-}default $1:" allowed=${option[allowed-host]-} control=${option[control-host]}
	local internal=${option[internal]-} capped=${option[capped]-}
	if [[ $1 == deny ]]; then
		[[ -z $allowed ]] || check "$label $allowed answers" fetch deny "$allowed" answers
		check "$label $control does not resolve" fetch deny "$control" unresolved
	else
		check "$label $control answers" fetch allow "$control" answers
		[[ -z $internal ]] || check "$label internal $internal:443 is dropped" fetch allow "$internal:443" dropped
		[[ -z $capped ]] || check "$label capped $capped is dropped" fetch allow "$capped" dropped
	fi
}

# The rules are read here and not by egress, so that a fault in egress cannot vouch for itself.
declare -A rule_file   # by key, with gzip expanded
declare -A rule_source # by key: the folder or ConfigMap, as egress logs it

# is_rule_key KEY: the key counts towards the rules' digest.
is_rule_key() {
	local backup='\.(sw[pox]|bak|backup|old|orig|rej|save|te?mp|part|dpkg-(old|new|dist)|rpm(new|save))$'
	[[ $1 =~ ^(deny\.always(\.[-._a-zA-Z0-9]*)?|allow\.always|reachable\.ports\.cap|leasable\.cidrs|drop\.established|deny\.action|keep\.leases)$ && ! ${1,,} =~ $backup ]]
}

# fetch_configmap NAMESPACE NAME adds its rule keys, and names a repeated key as egress does.
fetch_configmap() {
	local get=(kube get configmap --namespace "$1" "$2" --output) keys field key file
	# shellcheck disable=SC2016 # the template's own variables
	keys=$("${get[@]}" 'go-template={{range $k, $_ := .data}}data {{println $k}}{{end}}{{range $k, $_ := .binaryData}}binaryData {{println $k}}{{end}}') || return
	while read -r field key; do
		is_rule_key "$key" || continue
		file=$(mktemp -p "$scratch") || return
		"${get[@]}" "go-template={{index .$field \"$key\"}}" </dev/null |
			if [[ $field == data ]]; then cat; else base64 -d | gzip -dcf; fi >"$file" || return
		if grep -aq '[^[:space:]]' "${rule_file[$key]-/dev/null}"; then
			grep -aq '[^[:space:]]' "$file" || continue
			key+="@$1/$2"
		fi
		rule_file[$key]=$file rule_source[$key]=configmap/$1/$2
	done <<<"$keys"
}

# fetch_configmaps LIST
fetch_configmaps() {
	local name
	for name in ${1//,/ }; do
		[[ $name == */* ]] || name=${option[namespace]}/$name
		fetch_configmap "${name%/*}" "${name#*/}" || give_up "cannot read the ConfigMap $name"
	done
}

# fetch_mounted KEY
fetch_mounted() {
	in_egress cat "${option[rules-dir]}/$1" | gzip -dcf >"$scratch/mounted-$1"
}

# check_mounted_rules adds the rule keys of the pod's folder.
check_mounted_rules() {
	local key keys=()
	while read -r key; do
		if is_rule_key "$key"; then keys+=("$key"); fi
	done < <(in_egress ls -1 "${option[rules-dir]}" 2>/dev/null </dev/null)
	# A pod with no rules at all is a mistake, so name what is usually there.
	((${#keys[@]})) || keys=(deny.always allow.always reachable.ports.cap)
	for key in "${keys[@]}"; do
		check "mounted: $key" fetch_mounted "$key"
		rule_file[$key]=$scratch/mounted-$key rule_source[$key]=${option[rules-dir]}
	done
}

# published_digest is what egress_overlay_info shows for these files.
published_digest() {
	local key
	printf '%s\n' "${!rule_file[@]}" | LC_ALL=C sort | while read -r key; do
		if [[ -n $key && -s ${rule_file[$key]} ]]; then echo "$key $(sha256sum <"${rule_file[$key]}" | cut -c-64)"; fi
	done | sha256sum | cut -c-64
}

# entries PREFIX prints the lines of the keys with that prefix, without comments.
entries() {
	local key
	for key in "${!rule_file[@]}"; do
		if [[ $key == "$1"* ]]; then cat "${rule_file[$key]}" && echo; fi
	done | LC_ALL=C tr -d '\0\200-\377' | tr '\r' '\n' | sed -E 's/[#;!].*//; s/[[:space:]]*-[[:space:]]*/-/; s/^[[:space:]]+|[[:space:]]+$//g'
}

# to_ranges turns lines that are ports, IPv4 addresses, CIDRs or ranges into "FIRST LAST TEXT", sorted.
to_ranges() {
	grep -E "^$1(-$1|/([12]?[0-9]|3[0-2]))?\$" | awk -F '[-/]' '
		function number(text,  part) {
			return split(text, part, ".") == 1 ? text + 0 : ((part[1] * 256 + part[2]) * 256 + part[3]) * 256 + part[4]
		}
		{ first = number($1); last = number($NF) }
		/\// { size = 2 ^ (32 - $2); first -= first % size; last = first + size - 1 }
		first <= last { printf "%.0f %.0f %s\n", first, last, $0 }' | sort -n
	return 0
}
octet='(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])'
address="$octet(\\.$octet){3}" port='[0-9]+'

# covered COMPLAINT INNER OUTER: each range in the file INNER lies within the ranges of OUTER.
covered() {
	awk -v complaint="$1" '
		FILENAME == ARGV[1] {
			if (count && $1 <= last[count] + 1) { if ($2 > last[count]) last[count] = $2 }
			else { first[++count] = $1; last[count] = $2 }
			next
		}
		{ while (at <= count && (!at || last[at] < $1)) at++ }
		at > count || $1 < first[at] || $2 > last[at] { print complaint ": " $3; failed = 1 }
		END { exit failed }' "$3" "$2"
}

# read_expectations sums up the rule keys for the checks of the kernel.
read_expectations() {
	digest=$(published_digest)
	entries deny.always | to_ranges "$address" >"$scratch/denied"
	entries reachable.ports.cap | to_ranges "$port" >"$scratch/cap"
	denied_count=$(wc -l <"$scratch/denied")
	covered "" <(to_ranges "$address" <<<"$metadata_address") "$scratch/denied" >/dev/null ||
		echo "note  the rules do not deny the metadata address, $metadata_address"
}

# What runs in the container counts against its memory limit, and nft needs over 500 bytes for
# each set element that it loads. Even "list chain" loads every set; a terse ruleset loads none.
list_dispatch() {
	in_egress nft --terse list ruleset inet | awk -v table="$table" '
		$1 == "table" { ours = $3 == table }
		$1 == "chain" { inside = ours && $2 == "dispatch" }
		inside { print; found = 1 }
		$1 == "}" { inside = 0 }
		END { if (!found) print "the kernel has no chain dispatch in table " table > "/dev/stderr"; exit !found }'
}

# list_small_set SET prints one element a line. If the set is not small, nft fails and egress is unharmed.
list_small_set() {
	in_egress sh -c "ulimit -d $nft_memory && exec nft list set inet $table $1" |
		sed -n '/elements = /,$p' | tr -s ' \t,{}' '\n'
}

# list_address_set SET. Only a large rule file gets sets named deny_feed, so nft is not tried on those.
list_address_set() {
	if [[ $1 != deny_feed* ]] && list_small_set "$1" 2>/dev/null; then return; fi
	in_egress egress list-set "$1"
}

denies_in_kernel() {
	local chain set
	chain=$(list_dispatch) || return
	while read -r set; do
		list_address_set "${set#@}" </dev/null || return
	done < <(grep -oE '@deny_(always|feed)_v4\w*' <<<"$chain") >"$scratch/elements"
	to_ranges "$address" <"$scratch/elements" >"$scratch/kernel"
	covered "not denied" "$scratch/denied" "$scratch/kernel"
}

# denies_in_sandbox_set UID: OpenSandbox's own script looks for the denied ranges there.
denies_in_sandbox_set() {
	local id
	id=$(printf '%s' "${1,,}" | LC_ALL=C tr -c 'a-z0-9_' _)
	list_address_set "subj_s_${id}_deny_v4" | to_ranges "$address" >"$scratch/kernel" &&
		covered missing "$scratch/denied" "$scratch/kernel"
}

cap_in_kernel() {
	local chain
	chain=$(list_dispatch) || return
	if [[ $chain =~ @(port_cap_[ab]) ]]; then list_small_set "${BASH_REMATCH[1]}"; fi | to_ranges "$port" >"$scratch/kernel" &&
		covered "missing from the kernel's cap" "$scratch/cap" "$scratch/kernel" &&
		covered "only in the kernel's cap" "$scratch/kernel" "$scratch/cap"
}

ports_outside_cap() {
	awk 'BEGIN { next_port = 1 }
		$1 > next_port { print next_port "-" $1 - 1 }
		$2 >= next_port { next_port = $2 + 1 }
		END { if (NR && next_port <= 65535) print next_port "-65535" }' "$scratch/cap" | to_ranges "$port"
}

# OpenSandbox's own script looks for the ports outside the cap in dispatch.
cap_in_dispatch() {
	list_dispatch | sed -n 's/.*tcp dport {\(.*\)}.*/\1/p' | tr -s ' ,' '\n' | to_ranges "$port" >"$scratch/kernel" &&
		covered missing "$scratch/outside" "$scratch/kernel"
}

logged() {
	grep -qF -- "$1" "$scratch/log" || { echo "no log line has: $1"; return 1; }
}

# check_parsed KEY TEXT: if the pod was given the key, its log has the text and the key's place.
check_parsed() {
	[[ -z ${rule_file[$1]-} ]] || check "parsed: $1" logged "$2 from ${rule_source[$1]}/$1"
}

last_logged_digest_is_published() {
	local line
	line=$(grep -F '"operator rules loaded"' "$scratch/log" | tail -n 1)
	[[ $line == *"$digest"* ]] || { echo "the last load was: ${line:-not logged}"; return 1; }
}

# watched_configmaps prints the pod's own list. The log serves if that came as a flag, but may lack some.
watched_configmaps() {
	# shellcheck disable=SC2016 # the container's variable
	in_egress sh -c 'echo "$OPENSANDBOX_EGRESS_RULES_CONFIGMAP"' </dev/null | grep . ||
		sed -nE 's|.* from configmap/([^/]+/[^/]+)/.*|\1|p' "$scratch/log" | awk '!seen[$0]++'
}

check_pod() {
	local sandbox outside_count
	egress_log >"$scratch/log" </dev/null
	if [[ -n ${option[configmap]-} ]] || grep -qF 'rule(s) from configmap/' "$scratch/log"; then
		fetch_configmaps "${option[configmap]-$(watched_configmaps)}"
	else
		check_mounted_rules
	fi
	read_expectations
	check_parsed deny.always "always-deny rule(s)"
	check_parsed allow.always "always-allow rule(s)"
	[[ ! -s $scratch/cap ]] || check_parsed reachable.ports.cap "loaded port floor"
	check "loaded: the published rules (${digest:0:12})" last_logged_digest_is_published

	check "kernel: the port cap is as published" cap_in_kernel
	ports_outside_cap >"$scratch/outside"
	outside_count=$(wc -l <"$scratch/outside")
	if ((outside_count > 0 && outside_count < max_listed_port_ranges)); then
		check "kernel: dispatch lists the ports outside the cap" cap_in_dispatch
	fi
	check "kernel: denies the $denied_count IPv4 entries" denies_in_kernel
	if ((denied_count <= max_repeated_ranges)); then
		for sandbox in deny allow; do
			check "kernel: the default-$sandbox sandbox's deny set holds the $denied_count IPv4 entries" \
				denies_in_sandbox_set "${option[$sandbox-uid]}"
		done
	fi
	check_traffic deny
	check_traffic allow
}

# An older image has no curl, and a NetworkPolicy may bar the API server's proxy.
pod_metrics() {
	in_egress bash -c 'exec 3<>/dev/tcp/127.0.0.1/18081 && printf "GET /metrics HTTP/1.0\r\n\r\n" >&3 && cat <&3'
}

has_digest() {
	local metrics
	metrics=$(pod_metrics) || return
	grep -q "^egress_overlay_info{.*digest=\"$digest\"" <<<"$metrics" && return
	grep -E '^egress_overlay_(info|reload_failing|configmap_watched)' <<<"$metrics"
	return 1
}

is_healthy() {
	local metrics
	metrics=$(pod_metrics) || return
	grep -qE '^egress_enforcing(\{.*\})? 1$' <<<"$metrics" || { echo "egress_enforcing is not 1"; return 1; }
	! grep -E '^egress_overlay_(reload_failing(\{.*\})? 1|configmap_watched\{.*\} 0)$' <<<"$metrics"
}

list_pods() {
	kube get pods --namespace "${option[namespace]}" --selector "app=sandbox-fastlet,fast-sandbox.io/pool=${option[pool]}" \
		--output 'jsonpath={.items[*].metadata.name}'
}

# The pods are listed anew each time, because a pool may be starting or replacing them.
pool_is_up_to_date() {
	local pods POD
	pods=$(list_pods) && [[ -n $pods ]] || return
	for POD in $pods; do
		has_digest && is_healthy || return
	done
}

check_pool() {
	local pods probes='' probed=0 before placed policy
	fetch_configmaps "${option[configmap]-egress-network-security-rules}"
	read_expectations
	while ((SECONDS < 10#${option[wait]})) && ! pool_is_up_to_date &>/dev/null </dev/null; do
		sleep 1
	done

	pods=$(list_pods) || give_up "cannot list the pods"
	[[ -n $pods ]] || give_up "the pool ${option[pool]} has no pods in ${option[namespace]}"
	if [[ -n ${option[sandbox-exec]-} ]]; then
		probes=$(kube get sandboxes.sandbox.fast.io --all-namespaces --selector 'egress-probe in (deny,allow)' --no-headers --output \
			custom-columns=:status.placement.fastletName,:metadata.labels.egress-probe,:metadata.namespace,:metadata.name,:metadata.uid) ||
			give_up "cannot list the sandboxes"
	fi

	export POD SANDBOX SANDBOX_NAMESPACE SANDBOX_UID
	for POD in $pods; do
		check "$POD: loaded: the published rules (${digest:0:12})" has_digest
		check "$POD: healthy: enforcing, and following edits" is_healthy
		check "$POD: kernel: denies the $denied_count IPv4 entries" denies_in_kernel
		check "$POD: kernel: the port cap is as published" cap_in_kernel
		before=$probed
		while read -r placed policy SANDBOX_NAMESPACE SANDBOX SANDBOX_UID; do
			[[ $placed == "$POD" ]] || continue
			check_traffic "$policy" "$POD: $SANDBOX: "
			probed=$((probed + 1))
		done <<<"$probes"
		((probed > before)) || echo "skip  $POD: live traffic, for lack of a probe sandbox or --sandbox-exec"
	done
	[[ -z ${option[sandbox-exec]-} ]] || check "a sandbox labelled egress-probe runs in the pool" test "$probed" -gt 0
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
	local name given=() known required
	while (($#)); do
		case $1 in -h | --help) usage && exit ;; esac
		name=${1#--}
		[[ $1 == --?* && " ${pod_options[*]} ${pool_options[*]} ${targets[*]} rules-dir silence " == *" $name "* ]] || misuse "unknown option $1"
		[[ -n ${2-} ]] || misuse "$1 needs a value"
		option[$name]=$2
		given+=("$name")
		shift 2
	done
	if [[ -z ${option[pool]-} ]]; then
		required=("${pod_options[@]}" control-host) known=("${pod_options[@]}" "${targets[@]}" rules-dir silence kubectl configmap)
	elif [[ -n ${option[sandbox-exec]-} ]]; then
		required=(control-host) known=("${pool_options[@]}" "${targets[@]}" silence)
	else
		required=() known=("${pool_options[@]}")
	fi
	for name in "${given[@]}"; do
		[[ " ${known[*]} " != *" $name "* ]] || continue
		[[ -n ${option[pool]-} ]] || misuse "--$name needs --pool"
		[[ " ${targets[*]} silence " != *" $name "* ]] || misuse "--$name needs --sandbox-exec"
		misuse "--$name does not go with --pool"
	done
	for name in "${required[@]}"; do
		[[ -n ${option[$name]-} ]] || misuse "--$name is required"
	done
	[[ ${option[silence]} =~ ^[1-9][0-9]?$ ]] || misuse "--silence takes 1 to 99 seconds"
	[[ ${option[wait]} =~ ^[0-9]{1,4}$ ]] || misuse "--wait takes 0 to 9999 seconds"
	[[ ${option[capped]-:0} =~ :[0-9]+$ ]] || misuse "--capped takes HOST:PORT"
	for name in "${targets[@]}"; do
		[[ ${option[$name]-} != *"$metadata_address"* ]] || misuse "--$name: the metadata address is never contacted"
	done
}

(($#)) || check_lab
read_options "$@"
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
if [[ -n ${option[pool]-} ]]; then check_pool; else check_pod; fi
echo "$((checks - failures)) of $checks checks hold"
((failures == 0))
