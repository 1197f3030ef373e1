package main

import (
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestListSetPrintsWhatTheKernelHolds(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.Nft(`table inet ` + lab.Table + ` {
		set single { type ipv4_addr; elements = { 192.0.2.9, 0.0.0.0, 192.0.2.1 }; }
		set ranges { type ipv4_addr; flags interval; elements = { 10.0.0.0/8, 11.0.0.0-11.0.0.5, 192.0.2.1, 240.0.0.0/4 }; }
		set empty { type ipv4_addr; flags interval; }
		set ports { type inet_service; }
	}`)
	for set, want := range map[string]string{
		"single": "0.0.0.0\n192.0.2.1\n192.0.2.9\n",
		"ranges": "10.0.0.0-10.255.255.255\n11.0.0.0-11.0.0.5\n192.0.2.1\n240.0.0.0-255.255.255.255\n",
		"empty":  "",
	} {
		if got := l.Pod.MustRun("egress", "list-set", set); got != want {
			t.Errorf("%s: got\n%swant\n%s", set, got, want)
		}
	}
	for set, want := range map[string]string{"ports": "does not hold IPv4 addresses", "missing": `set "missing" of table inet`} {
		if got := l.Pod.Run("egress", "list-set", set); got.Status != 2 || !strings.Contains(got.Stderr, want) {
			t.Errorf("%s: %v", set, got)
		}
	}
}
