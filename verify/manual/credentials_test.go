package manual

import (
	"path/filepath"

	"fastlet-egress/verify/lab"
)

// followCredentials goes from the page's CA to its token. make test-node follows the rest, which needs a cluster.
func followCredentials(r *reader) {
	follow := func(heading string) {
		for _, b := range r.blocks {
			if b.heading == heading && b.language == "sh" {
				r.run(b.text)
			}
		}
	}
	follow("Make a CA")
	seed := filepath.Join(r.Dir, "egress-ca") // the lab's folder is HOME
	r.Intercept()
	r.Trust(filepath.Join(seed, "tls.crt"))
	r.Egress.Start(lab.Settings{"MITM_CA_SEED_DIR": seed})
	r.World.Zone.Add("api.example", lab.Web)
	box := r.Sandbox("a").Activate(lab.DefaultDeny())

	r.env = append(r.env, "API_TOKEN=s3cret", "SANDBOX_UID="+box.UID, "RUN_IN_SANDBOX="+box.Prefix())
	follow("Give a sandbox a token")
	if got := r.World.LastHeader("api.example").Get("Authorization"); got != "Bearer s3cret" {
		r.t.Errorf("the origin got the authorization %q", got)
	}
}
