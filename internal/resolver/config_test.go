package resolver

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/zap"
)

func TestParseServers(t *testing.T) {
	for text, want := range map[string]string{
		" ":                                    "[]",
		"192.0.2.1, 192.0.2.2:5353,,192.0.2.1": "[192.0.2.1:53 192.0.2.2:5353]",
		"2001:db8::1,[2001:db8::2],[::1]:54":   "[[2001:db8::1]:53 [2001:db8::2]:53 [::1]:54]",
		"::ffff:192.0.2.1":                     "[192.0.2.1:53]",
	} {
		if got, err := ParseServers(text); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%q: got %v, %v; want %s", text, got, err, want)
		}
	}
	for _, bad := range []string{"dns.test", "dns.test:53", "192.0.2.1:0", "192.0.2.1:70000", "192.0.2.1:", "192.0.2.0/24", "0.0.0.0", "224.0.0.251"} {
		if _, err := ParseServers("192.0.2.9," + bad); err == nil || !strings.Contains(err.Error(), bad) {
			t.Errorf("%q: got %v, want an error that names it", bad, err)
		}
	}
}

func TestReadResolvConf(t *testing.T) {
	read := func(text string) (string, error) {
		path := filepath.Join(t.TempDir(), "resolv.conf")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		servers, search, err := ReadResolvConf(path)
		return fmt.Sprint(servers, search), err
	}
	many := "nameserver 127.0.0.1\n"
	for i := range 12 {
		many += fmt.Sprintf("nameserver 192.0.2.%d\n", i+1)
	}
	if got, _ := read(many); strings.Count(got, ":53") != 10 || strings.Contains(got, "127.") {
		t.Errorf("of 13 servers, got %s", got)
	}
	for text, want := range map[string]string{
		"options ndots:5\n# nameserver 192.0.2.1\n":                                               "[] []",
		"nameserver 127.0.0.53\r\nnameserver junk\nnameserver\t192.0.2.1;x\nnameserver 192.0.2.1": "[192.0.2.1:53 127.0.0.53:53] []",
		"domain old.test\nsearch SVC.cluster.local. . cluster.local # c\n":                        "[] [svc.cluster.local cluster.local]",
	} {
		if got, err := read(text); err != nil || got != want {
			t.Errorf("%q: got %s, %v; want %s", text, got, err, want)
		}
	}
	if _, err := read(strings.Repeat("#", maxResolvConfBytes+1)); err == nil {
		t.Error("an oversized file was read")
	}
	if _, _, err := ReadResolvConf(filepath.Join(t.TempDir(), "absent")); !os.IsNotExist(err) {
		t.Errorf("a missing file: got %v", err)
	}
}

func TestNoServersIsAnError(t *testing.T) {
	if _, err := New(Config{}, nil, zap.NewNop()); err == nil {
		t.Error("a resolver without servers was made")
	}
}
