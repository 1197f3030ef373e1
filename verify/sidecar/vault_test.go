package sidecar

import (
	"errors"
	"net/http"
	"os"
	"reflect"
	"testing"

	opensandbox "github.com/alibaba/OpenSandbox/sdks/sandbox/go"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

const (
	tokenHeader = "OPENSANDBOX-EGRESS-AUTH: token"
	exportedCA  = "/opt/opensandbox/mitmproxy-ca-cert.pem"
)

// startWithVault starts a sidecar that exports its CA. The path is fixed, so such tests cannot run in parallel.
func startWithVault(t *testing.T, settings ...lab.Settings) sidecar {
	t.Helper()
	s := newSidecar(t)
	must(t, unix.Mount("tmpfs", "/opt", "tmpfs", 0, "")) // in the suite's own mount namespace
	t.Cleanup(func() { _ = unix.Unmount("/opt", unix.MNT_DETACH) })
	must(t, os.Mkdir("/opt/opensandbox", 0o755))
	s.Egress.Start(append(settings, lab.Settings{
		"RULES": everyName, "TOKEN": "token", "MITMPROXY_TRANSPARENT": "true", "MITMPROXY_UPSTREAM_EXTRA_CA": s.World.CA.File,
	})...)
	s.Trust(exportedCA)
	return s
}

func TestOpenSandboxSDKDrivesTheVault(t *testing.T) {
	s, ctx := startWithVault(t), t.Context()
	fromOutside := opensandbox.WithHTTPClient(&http.Client{Transport: &http.Transport{DialContext: s.World.DialContext, DisableKeepAlives: true}})
	client := opensandbox.NewEgressClient("http://"+lab.HostPort(lab.PodAddress, 18080), "token", fromOutside)
	fails := func(status int, err error) {
		t.Helper()
		if refusal, ok := errors.AsType[*opensandbox.APIError](err); !ok || refusal.StatusCode != status {
			t.Errorf("got %v, want status %d", err, status)
		}
	}
	sends := func(host, header, want string) {
		t.Helper()
		s.Pod.Get("https://" + host + "/").OK()
		if got := s.World.LastHeader(host).Get(header); got != want {
			t.Errorf("%s got %s: %q, want %q", host, header, got, want)
		}
	}
	key := func(value string) []opensandbox.Credential {
		return []opensandbox.Credential{{Name: "key", Source: opensandbox.CredentialSource{Value: value}}}
	}
	binding := func(name, host string, auth opensandbox.CredentialAuth) []opensandbox.CredentialBinding {
		return []opensandbox.CredentialBinding{{Name: name, Match: opensandbox.CredentialMatch{Hosts: []string{host}}, Auth: auth}}
	}

	create := opensandbox.CredentialVaultCreateRequest{Credentials: key("one"), Bindings: binding("good", "good.test", opensandbox.CredentialAuth{Type: "bearer", Credential: "key"})}
	_, err := client.CreateCredentialVault(ctx, create)
	must(t, err)
	sends("good.test", "Authorization", "Bearer one")
	sends("evil.test", "Authorization", "")
	_, err = client.CreateCredentialVault(ctx, create)
	fails(http.StatusConflict, err)

	patch := opensandbox.CredentialVaultPatchRequest{
		ExpectedRevision: new(1), Credentials: &opensandbox.CredentialMutationSet{Replace: key("two")},
		Bindings: &opensandbox.CredentialBindingMutationSet{Add: binding("other", "other.test", opensandbox.CredentialAuth{Type: "apiKey", Name: "x-key", Credential: "key"})},
	}
	patched, err := client.PatchCredentialVault(ctx, patch)
	must(t, err)
	sends("good.test", "Authorization", "Bearer two")
	sends("other.test", "X-Key", "two")
	_, err = client.PatchCredentialVault(ctx, patch)
	fails(http.StatusConflict, err)

	state, stateErr := client.GetCredentialVault(ctx)
	credentials, credentialsErr := client.ListCredentialVaultCredentials(ctx)
	bindings, bindingsErr := client.ListCredentialVaultBindings(ctx)
	credential, credentialErr := client.GetCredentialVaultCredential(ctx, "key")
	other, otherErr := client.GetCredentialVaultBinding(ctx, "other")
	must(t, errors.Join(stateErr, credentialsErr, bindingsErr, credentialErr, otherErr))
	listed := &opensandbox.CredentialVaultState{Revision: bindings.Revision, Credentials: credentials.Credentials, Bindings: bindings.Bindings}
	if !reflect.DeepEqual(state, patched) || !reflect.DeepEqual(state, listed) || credential.Revision != 2 || other.Auth.Name != "X-Key" {
		t.Errorf("the state is %+v, but the lists give %+v, %+v and %+v", state, listed, credential, other)
	}
	_, err = client.GetCredentialVaultBinding(ctx, "none")
	fails(http.StatusNotFound, err)
	_, err = client.PatchPolicy(ctx, []opensandbox.NetworkRule{{Action: "deny", Target: "good.test"}})
	fails(http.StatusBadRequest, err)

	must(t, client.DeleteCredentialVault(ctx))
	sends("good.test", "Authorization", "")
	fails(http.StatusNotFound, client.DeleteCredentialVault(ctx))
}

func TestVaultWritesNeedAnEncryptedPath(t *testing.T) {
	s := startWithVault(t, lab.Settings{"CREDENTIAL_VAULT_REQUIRE_TLS": "true", "CREDENTIAL_VAULT_TRUSTED_PROXY_CIDRS": "0.0.0.0/0"})
	post := func(headers ...string) string {
		args := []string{"-s", "-o", "/dev/null", "-w", "%{http_code}", "-d", "{}", "-H", tokenHeader, "http://" + lab.HostPort(lab.PodAddress, 18080) + "/credential-vault"}
		for _, header := range headers {
			args = append(args, "-H", header)
		}
		return s.World.MustRun("curl", args...)
	}
	if plain, vouched := post(), post("X-Forwarded-Proto: https"); plain != "426" || vouched != "201" {
		t.Errorf("got %s in plain text, and %s through a trusted proxy", plain, vouched)
	}
	s.API.Call(http.MethodDelete, "/credential-vault", nil, tokenHeader).Want(http.StatusNoContent) // from loopback
	s.API.Get("/credential-vault/_active").Want(http.StatusForbidden)
}

func TestVaultWritesNameWhatTheyLack(t *testing.T) {
	t.Parallel()
	for lacks, settings := range map[string]lab.Settings{
		"TOKEN":                 {},
		"MODE":                  {"TOKEN": "token", "MODE": modeDNS},
		"MITMPROXY_TRANSPARENT": {"TOKEN": "token"},
	} {
		start(t, everyName, settings).API.Call(http.MethodPost, "/credential-vault", "{", tokenHeader).Want(http.StatusPreconditionFailed, lacks)
	}
}
