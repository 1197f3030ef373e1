package main

import (
	"net/http"
	"strings"

	"fastlet-egress/verify/lab"
)

const (
	gitHost = "git.test"
	token   = "demo-token-4f8a"

	oneRepository = `{"egress":[{"action":"allow","target":"git.test","http":[{"paths":["/team/app/*"]}]},{"action":"allow","target":"pypi.test"}]}`
)

func (d *demo) credentials() {
	d.World.Zone.Add(gitHost, "203.0.113.60")
	d.World.RequireBearer(gitHost, token)
	coder := d.Sandbox("coder")
	d.bind(coder, oneRepository)
	d.say("")
	d.fetch(coder, "/team/app/info", http.StatusUnauthorized, "the sandbox has no token")

	d.say("")
	d.say("The platform puts a token for %s in the sandbox's vault.", gitHost)
	d.say("")
	coder.PutVault(lab.BearerVault(token, gitHost)).Want(http.StatusCreated)
	reply := d.fetch(coder, "/team/app/info", http.StatusOK, "egress added the token on the way")
	echoed := reply.Header.Get("X-Token-Seen")
	if !strings.Contains(echoed, "[REDACTED]") {
		d.t.Fatalf("the echoed token should have been redacted, and is %q", echoed)
	}
	d.say("         the origin echoed it in a header, and the sandbox saw: %s", echoed)
	d.fetch(coder, "/team/other/info", http.StatusForbidden, "the token would do, but the HTTP rule does not")

	d.try(coder, "pypi.test", 443, answers, "not decrypted: it has no credential and no HTTP rule")
	if issuer := coder.Session("pypi.test", lab.Web, 443).Issuer(); issuer == lab.SeedCAName {
		d.t.Fatalf("pypi.test should have shown its own certificate")
	}
}

// fetch has a sandbox get a path of gitHost over HTTPS, and tells the status.
func (d *demo) fetch(box *lab.Sandbox, path string, status int, why string) lab.Reply {
	reply := box.Get("https://" + gitHost + path).Want(status)
	d.say("%-8s -> %-25s %d  %s", box.UID, gitHost+path, status, why)
	return reply
}
