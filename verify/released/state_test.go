package released

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

const (
	storedFolder = "stored"       // every file that the release wrote, byte for byte
	repliesFile  = "replies.json" // what it answered on the profile's storedRoutes
	digestFile   = "digest.txt"   // what it showed in egress_overlay_info
)

func recordState(t *testing.T, of profile, fixtures string) {
	p := of.newPod(t)
	of.populate(p)
	replies := map[string]json.RawMessage{}
	for _, path := range of.storedRoutes {
		replies[path] = json.RawMessage(p.get(path).OK().Body)
	}
	digest := p.rulesDigest()
	p.Egress.Kill()

	must(t, os.CopyFS(filepath.Join(fixtures, storedFolder), os.DirFS(p.stored)))
	text, err := json.MarshalIndent(replies, "", " ")
	must(t, err)
	writeLines(t, filepath.Join(fixtures, repliesFile), []string{string(text)})
	writeLines(t, filepath.Join(fixtures, digestFile), []string{digest})
}

func TestStoredStateOpensWhole(t *testing.T) {
	t.Parallel()
	eachFixture(t, func(t *testing.T, of profile, fixtures string) {
		for name, rules := range map[string]lab.Rules{
			"same_rules": operatorRules,
			// The daemon can only start from the release's copy of the rules.
			"stored_overlay": {lab.DenyAlways: "10.0.0.0/33\n"},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				p := of.newPod(t)
				p.restore(filepath.Join(fixtures, storedFolder))
				p.ConfigMap.Publish(rules)
				p.Egress.Start()

				// The second start reads whatever the first one has rewritten.
				p.checkReplies(fixtures)
				p.Egress.Restart()
				p.checkReplies(fixtures)
				of.checkEnforced(p)
			})
		}
	})
}

// checkReplies compares what the daemon reads back with what the release did.
func (p *pod) checkReplies(fixtures string) {
	p.t.Helper()
	var replies map[string]any
	must(p.t, json.Unmarshal([]byte(readFile(p.t, filepath.Join(fixtures, repliesFile))), &replies))
	for path, want := range replies {
		var got any
		reply := p.call(http.MethodGet, path, nil).OK()
		reply.Decode(&got)
		if !includes(got, want) {
			p.t.Errorf("GET %s: got %v, want what the release answered: %v", path, reply, want)
		}
	}
	if got, want := p.rulesDigest(), readLines(p.t, filepath.Join(fixtures, digestFile))[0]; got != want {
		p.t.Errorf("the rules have the digest %s, want the release's %s", got, want)
	}
}

// includes reports whether two JSON values are equal, but for further fields in got.
func includes(got, want any) bool {
	switch want := want.(type) {
	case map[string]any:
		object, isObject := got.(map[string]any)
		for field, value := range want {
			if !includes(object[field], value) {
				return false
			}
		}
		return isObject
	case []any:
		list, isList := got.([]any)
		return isList && slices.EqualFunc(list, want, includes)
	default:
		return got == want
	}
}

var overlayInfo = regexp.MustCompile(`egress_overlay_info\{digest="(\w+)".*\} 1`)

func (p *pod) rulesDigest() string {
	p.t.Helper()
	series := overlayInfo.FindStringSubmatch(p.Metrics.Get("/metrics").OK().Body)
	if series == nil {
		p.t.Fatal("the metrics show no egress_overlay_info")
	}
	return series[1]
}

var (
	storedExpiry = regexp.MustCompile(`"expires":"[^"]*"`)
	storedDevice = regexp.MustCompile(`"device":\{[^}]*\}`)
)

// restore copies the release's files into the pod. Two things in them were true
// only where and when they were recorded, and are brought up to date: when each
// lease expires, and the index and MAC of each record's device.
func (p *pod) restore(stored string) {
	p.t.Helper()
	expiry := fmt.Sprintf(`"expires":%q`, time.Now().Add(5*time.Minute).UTC().Format(time.RFC3339))
	must(p.t, fs.WalkDir(os.DirFS(stored), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() {
			return os.MkdirAll(filepath.Join(p.stored, path), 0o700)
		}
		text := storedExpiry.ReplaceAllLiteralString(readFile(p.t, filepath.Join(stored, path)), expiry)
		if box := p.boxes[strings.TrimSuffix(entry.Name(), ".json")]; box != nil {
			text = storedDevice.ReplaceAllLiteralString(text, p.deviceField(box))
		}
		return os.WriteFile(filepath.Join(p.stored, path), []byte(text), 0o600)
	}))
}

func (p *pod) deviceField(box *lab.Sandbox) string {
	p.t.Helper()
	var device *net.Interface
	must(p.t, p.Pod.Do(func() (err error) {
		device, err = net.InterfaceByName(box.Veth)
		return err
	}))
	return fmt.Sprintf(`"device":{"index":%d,"mac":"%s"}`, device.Index, device.HardwareAddr)
}
