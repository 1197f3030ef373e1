package endurance

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// changer puts one sandbox through policy swaps, overlay reloads and kills.
type changer struct {
	t        *testing.T
	lab      *lab.Lab
	box      *lab.Sandbox
	random   *rand.Rand
	input    string // of the binding
	policies []string
	overlays []lab.Rules

	dropEstablished bool

	policy, overlay       int
	swaps, reloads, kills int
}

// another picks any of count but the current one.
func (c *changer) another(current, count int) int {
	return (current + 1 + c.random.IntN(count-1)) % count
}

func (c *changer) swap() {
	c.t.Helper()
	c.policy = c.another(c.policy, len(c.policies))
	c.swaps++
	putPolicy(c.lab, c.box, c.policies[c.policy], c.dropEstablished).OK()
}

func putPolicy(l *lab.Lab, box *lab.Sandbox, policy string, dropEstablished bool) lab.Reply {
	return l.API.Call(http.MethodPut, fmt.Sprint(box.PolicyPath(), "?dropEstablished=", dropEstablished), `{"policy":`+policy+`}`)
}

// reload is ConfigMap.Apply without reading the whole log each time.
func (c *changer) reload() {
	c.t.Helper()
	c.overlay = c.another(c.overlay, len(c.overlays))
	c.reloads++
	rules := maps.Clone(c.overlays[c.overlay])
	rules["drop.established"] = fmt.Sprint(c.dropEstablished)

	log, err := os.Open(c.lab.Egress.LogFile)
	must(c.t, err)
	defer log.Close()
	_, err = log.Seek(0, io.SeekEnd)
	must(c.t, err)
	c.lab.ConfigMap.Publish(rules)
	var written bytes.Buffer
	for deadline := time.Now().Add(lab.Patience); !bytes.Contains(written.Bytes(), []byte(lab.RulesLoaded)); time.Sleep(2 * time.Millisecond) {
		_, err := written.ReadFrom(log)
		must(c.t, err)
		if time.Now().After(deadline) {
			c.t.Fatalf("reload %d did not happen", c.reloads)
		}
	}
}

// kill ends with the Fastlet's replay.
func (c *changer) kill() {
	c.t.Helper()
	c.kills++
	c.lab.Egress.Kill()
	c.lab.Egress.Start()
	c.box.Activate(c.input)
}

// run makes count changes, and calls between after each.
func (c *changer) run(count int, withKills bool, between func()) {
	c.t.Helper()
	for n := 1; n <= count && !c.t.Failed(); n++ {
		switch {
		case withKills && n%100 == 0:
			c.kill()
		case c.random.IntN(8) == 0:
			c.reload()
		default:
			c.swap()
		}
		between()
	}
	c.t.Logf("so far %d swaps, %d reloads and %d kills", c.swaps, c.reloads, c.kills)
}
