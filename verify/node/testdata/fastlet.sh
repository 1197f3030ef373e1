#!/bin/bash
# A stand-in for the Fastlet. It makes a bridge and two slots, "deny" and "allow", named for their
# policies' default. Like the Fastlet, it sends its bindings again whenever egress has restarted.
set -e
trap 'exit 0' TERM
declare -A slots=([deny]=4 [allow]=5)

ip link add fsb0 address 02:00:00:00:00:01 up type bridge
ip address add 172.30.0.1/24 dev fsb0
nft 'table ip fastlet { chain out { type nat hook postrouting priority srcnat; ip saddr 172.30.0.0/24 oifname eth0 masquerade; }; }'
for name in "${!slots[@]}"; do
	ip netns add "$name"
	ip link add "fh${slots[$name]}" master fsb0 up type veth peer name eth0 netns "$name"
	nsenter --net="/run/netns/$name" ip -batch - <<-END
		address add 172.30.0.${slots[$name]}/24 dev eth0
		link set eth0 up
		route add default via 172.30.0.1
	END
done

# send NAME FIELDS
send() {
	curl --silent --show-error --fail --max-time 5 127.0.0.1:18080/_fastlet/v1/actions --data @- <<-END
		{"apiVersion": "sandbox.fast.io/actions/v1", "sandbox": {"uid": "$1", "name": "$1", "namespace": "default"},
		"revision": {"runtimeInstanceId": "rt-1", "attachmentId": "at-1"}, $2,
		"attachment": {"network": {"ip": "172.30.0.${slots[$1]}", "gateway": "172.30.0.1", "privateCidr": "172.30.0.0/24", "hostVeth": "fh${slots[$1]}"}}}
	END
}

send_bindings() {
	for name in "${!slots[@]}"; do
		send "$name" '"operation": "SET_BINDING", "binding": {"input": "{\"defaultAction\": \"'"$name"'\"}"}' || return
		send "$name" '"operation": "LIFECYCLE_HOOK", "hook": {"name": "sandbox.data-plane-ready"}' || return
	done
}

bound_to=
while ((SECONDS < 3000)); do
	if instance=$(curl --silent --max-time 1 127.0.0.1:18080/_fastlet/v1/actions/status | grep '"ready":true' | grep -o '"instanceId":"[^"]*"'); then
		if [[ $instance != "$bound_to" ]] && send_bindings; then bound_to=$instance; fi
	fi
	sleep 0.5
done
