package e2e

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"

	"fastlet-egress/subjects/api"
	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/verify/lab"
)

// rehearsal makes each change twice: as a dry run, and then for real.
type rehearsal struct {
	*lab.Lab
	t       *testing.T
	pages   []string // what GET says of these must not change in a dry run
	folders []string // nor may the files in these
	headers []string
}

func (r rehearsal) state() (text string) {
	for _, path := range r.pages {
		text += fmt.Sprintln(path, r.API.Call(http.MethodGet, path, nil, r.headers...).Body)
	}
	for _, folder := range r.folders {
		noError(r.t, filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				content, _ := os.ReadFile(path) // a temporary file may have gone
				text += fmt.Sprintln(path, string(content))
			}
			return err
		}))
	}
	return text
}

func (r rehearsal) twice(want int, method, path string, body any) {
	r.t.Helper()
	before := r.state()
	dry := r.API.Call(method, path+"?Dry_Run=true", body, r.headers...).Want(want)
	if after := r.state(); after != before {
		r.t.Fatalf("the dry run of %s %s changed\n%s\ninto\n%s", method, path, before, after)
	}
	if want < http.StatusMultipleChoices && !strings.Contains(dry.Body, `"dryRun":true`) {
		r.t.Errorf("the dry run of %s %s does not say that it was one: %v", method, path, dry)
	}
	if want >= http.StatusMultipleChoices {
		r.API.Call(method, path, body, r.headers...).Want(want)
		return
	}
	r.API.Call(method, path+"?colour=red", body, r.headers...).Want(want, `"warnings"`, "colour")
	if r.state() == before {
		r.t.Errorf("%s %s changes nothing that this test can see", method, path)
	}
}

// everyChangeReadsDryRun keeps a new route from ignoring the parameter.
func (r rehearsal) everyChangeReadsDryRun(tag string) {
	loadSpec(r.t).each(tag, func(method, path string, operation *openapi3.Operation) {
		if method == http.MethodGet || slices.Contains(operation.Tags, "metrics") || path == inspect.Prefix+"preview" {
			return
		}
		if operation.Parameters.GetByInAndName("query", api.DryRun) == nil {
			r.t.Errorf("%s %s does not document %s", method, path, api.DryRun)
		}
		if reply := r.API.Call(method, path+"?dryRun=maybe", "{}", r.headers...); reply.Status != http.StatusPreconditionFailed {
			reply.Want(http.StatusBadRequest, api.DryRun)
		}
	})
}

func TestADryRunChangesNothing(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	l.Intercept()
	l.Egress.Start()
	box, snapshots := l.Sandbox("a"), t.TempDir()
	r := rehearsal{
		Lab: l, t: t, folders: []string{l.Egress.Settings["VAULT_DIR"], snapshots},
		pages: []string{"/policy/a", "/vault/a", "/sandbox-configs", inspect.Prefix + "subjects"},
	}
	act := func(want int, envelope lab.Envelope) { t.Helper(); r.twice(want, "POST", lab.ActionsPath, envelope) }
	r.everyChangeReadsDryRun("fast-sandbox")

	act(400, box.BindingEnvelope(new("{")))
	act(409, box.HookEnvelope(lab.DataPlaneReady))
	act(200, box.BindingEnvelope(new(lab.DefaultAllow())))
	act(200, box.HookEnvelope(lab.DataPlaneReady))
	r.twice(412, "PUT", "/policy/a", `{"expectedRevision":7,"policy":{}}`)
	r.twice(200, "DELETE", "/policy/a", nil)
	r.twice(200, "PUT", "/policy/a", policyBody(lab.DefaultDeny(lab.Allow("a.test"))))
	r.twice(200, "PUT", inspect.Prefix+"subjects/a/policy", policyBody(lab.DefaultDeny()))
	r.twice(200, "PATCH", inspect.Prefix+"subjects/a/policy", `{"action":"allow","target":"a.test"}`)
	r.twice(400, "POST", "/vault/a", lab.BearerVault("s3cret", "b.test"))
	r.twice(201, "POST", "/vault/a", lab.BearerVault("s3cret", "a.test"))
	r.twice(200, "PUT", "/vault/a", lab.BearerVault("other", "a.test"))
	for _, kind := range []string{"POLICY", "VAULT"} {
		snapshot := filepath.Join(snapshots, kind)
		act(200, transfer(box, kind+"_EXPORT", snapshot))
		act(200, transfer(box, kind+"_IMPORT", snapshot))
		act(404, transfer(box, kind+"_IMPORT", snapshot+"-missing"))
	}
	r.twice(200, "DELETE", "/vault/a", nil)
	r.twice(201, "PUT", "/sandbox-configs/ci", someConfig)
	r.twice(200, "DELETE", "/sandbox-configs/ci", nil)
	r.twice(404, "DELETE", "/sandbox-configs/ci", nil)
	for _, method := range []string{"PUT", "DELETE"} {
		r.twice(200, method, quarantinePath("a"), nil)
		r.twice(404, method, quarantinePath("nobody"), nil)
	}

	// Even when they are refused, these two close a sandbox if they are made for real.
	noError(t, os.WriteFile(filepath.Join(snapshots, "bad"), []byte("{"), 0o600))
	before := r.state()
	for _, envelope := range []lab.Envelope{transfer(box, "POLICY_IMPORT", filepath.Join(snapshots, "bad")), box.Reset("b").BindingEnvelope(new("{"))} {
		l.API.Call("POST", lab.ActionsPath+"?dryRun=true", envelope).Want(400)
	}
	if after := r.state(); after != before {
		t.Errorf("a refused dry run changed\n%s\ninto\n%s", before, after)
	}
	act(200, box.Envelope("REMOVE_BINDING"))
}

func TestADryRunLeavesASidecarsPolicyAndFlows(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.LateBridge())
	l.Egress.Start(lab.Settings{"PROFILE": "sidecar", "RULES": lab.DefaultAllow(), "MAX_RULES": "1"})
	flow := l.Pod.Open("tcp", lab.Web, 443)
	for _, query := range []string{"dryRun", "dryRun=", "dryRun=All", "dryRun=true&dry-run=false", "a;dryRun=true", "dryRun=%zz"} {
		l.API.Call("PUT", "/policy?dropEstablished=true&"+query, "{}").Want(400)
	}
	l.API.Call("PUT", "/policy?DRYRUN=true&drop-established=true", "{}").OK("deny_all")
	flow.Continues()
	l.API.Call("PUT", "/policy?dryRun=false&drop-established=true", "{}").OK()
	flow.Ended()

	r := rehearsal{Lab: l, t: t, pages: []string{"/policy"}}
	r.everyChangeReadsDryRun("sidecar")
	r.twice(200, "POST", "/policy", lab.DefaultAllow())
	r.twice(200, "PATCH", "/policy", `[{"target":"a.test"}]`)
	r.twice(413, "PATCH", "/policy", `[{"target":"b.test"}]`)
	r.twice(200, "DELETE", "/policy", `["a.test"]`)
	r.twice(200, "PUT", "/policy", "")
}
