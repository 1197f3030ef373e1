package authority_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/internal/authority"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

const day = 24 * time.Hour

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func newKey() crypto.Signer { return must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)) }

// seed is a CA as an operator would make it.
type seed struct {
	certificate *x509.Certificate
	key         crypto.Signer
	chain       []byte // PEM, this certificate first
}

// newSeed makes a root, or with a parent an intermediate.
func newSeed(key crypto.Signer, parent *seed, adjust ...func(*x509.Certificate)) *seed {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, NotBefore: time.Now().Add(-400 * day), NotAfter: time.Now().Add(400 * day),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	for _, change := range adjust {
		change(template)
	}
	if parent == nil {
		parent = &seed{certificate: template, key: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, parent.certificate, key.Public(), parent.key))
	return &seed{must(x509.ParseCertificate(der)), key, append(asPEM("CERTIFICATE", der), parent.chain...)}
}

func asPEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

func (s *seed) folder(t *testing.T) string {
	folder := t.TempDir()
	check(os.WriteFile(filepath.Join(folder, "tls.crt"), s.chain, 0o600))
	check(os.WriteFile(filepath.Join(folder, "tls.key"), asPEM("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(s.key))), 0o600))
	return folder
}

func (s *seed) minter(t *testing.T) *authority.Minter {
	return must(authority.NewMinter(must(authority.Load(s.folder(t), time.Now())), nil))
}

func TestLoadNamesWhatIsWrongWithASeed(t *testing.T) {
	with := func(adjust func(*x509.Certificate)) string { return newSeed(newKey(), nil, adjust).folder(t) }
	replacing := func(name string, put func(path string) error) string {
		folder := newSeed(newKey(), nil).folder(t)
		check(os.Remove(filepath.Join(folder, name)))
		check(put(filepath.Join(folder, name)))
		return folder
	}
	mismatched := newSeed(newKey(), nil)
	mismatched.key = newKey()
	for want, folder := range map[string]string{
		"tls.crt: no such file":    t.TempDir(),
		"tls.key: no such file":    replacing("tls.key", func(string) error { return nil }),
		"not a regular file":       replacing("tls.crt", func(path string) error { return syscall.Mkfifo(path, 0o600) }),
		"any PEM data in key":      replacing("tls.key", func(path string) error { return os.WriteFile(path, []byte("s3cret"), 0o600) }),
		"does not match":           mismatched.folder(t),
		"basicConstraints CA:TRUE": with(func(c *x509.Certificate) { c.IsCA = false }),
		"keyCertSign":              with(func(c *x509.Certificate) { c.KeyUsage = x509.KeyUsageDigitalSignature }),
		"expired at":               with(func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }),
		"not valid before":         with(func(c *x509.Certificate) { c.NotBefore = time.Now().Add(time.Hour) }),
	} {
		if _, err := authority.Load(folder, time.Now()); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestACAPrintsAsItsFingerprint(t *testing.T) {
	s := newSeed(newKey(), nil)
	ca := must(authority.Load(s.folder(t), time.Now()))
	want := fmt.Sprintf("CA %x", sha256.Sum256(s.certificate.Raw))
	if got := fmt.Sprintf("%v|%+v|%#v", ca, ca, ca); got != want+"|"+want+"|"+want {
		t.Errorf("got %s", got)
	}
}

// verify checks a leaf with Go, and with the flag that Python 3.13 gives OpenSSL.
func verify(t *testing.T, leaf *tls.Certificate, rootPEM []byte, host string, at time.Time) {
	t.Helper()
	options := x509.VerifyOptions{DNSName: host, Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), CurrentTime: at}
	options.Roots.AppendCertsFromPEM(rootPEM)
	var sent []byte
	for _, der := range leaf.Certificate {
		sent = append(sent, asPEM("CERTIFICATE", der)...)
	}
	options.Intermediates.AppendCertsFromPEM(sent)
	if _, err := must(x509.ParseCertificate(leaf.Certificate[0])).Verify(options); err != nil {
		t.Errorf("%s: %v", host, err)
	}

	if _, err := exec.LookPath("openssl"); err != nil && os.Getenv("CI") != "true" {
		t.Log("without openssl, only Go's verifier has seen the leaf")
		return
	}
	openssl := exec.CommandContext(t.Context(), "openssl", "verify", "-x509_strict", "-auth_level", "2", "-purpose", "sslserver",
		"-verify_hostname", host, "-attime", fmt.Sprint(at.Unix()), "-CAfile", "root.pem", "-untrusted", "sent.pem", "sent.pem")
	openssl.Dir = t.TempDir()
	check(os.WriteFile(filepath.Join(openssl.Dir, "root.pem"), rootPEM, 0o600))
	check(os.WriteFile(filepath.Join(openssl.Dir, "sent.pem"), sent, 0o600))
	if said, err := openssl.CombinedOutput(); err != nil {
		t.Errorf("%s: %v: %s", host, err, said)
	}
}

func TestStrictVerifiersAcceptTheLeaves(t *testing.T) {
	_, edKey, err := ed25519.GenerateKey(nil)
	check(err)
	root, rsaRoot, edRoot := newSeed(newKey(), nil), newSeed(must(rsa.GenerateKey(rand.Reader, 2048)), nil), newSeed(edKey, nil)
	namesake := newSeed(newKey(), nil, func(c *x509.Certificate) { c.Subject.CommonName = "api.test" })
	for name, c := range map[string]struct{ issuer, root *seed }{
		"ECDSA": {root, root}, "RSA": {rsaRoot, rsaRoot}, "Ed25519": {edRoot, edRoot},
		"an intermediate": {newSeed(newKey(), newSeed(newKey(), root)), root}, "named like the host": {namesake, namesake},
	} {
		t.Run(name, func(t *testing.T) {
			m := c.issuer.minter(t)
			for _, host := range []string{"api.test", strings.Repeat(strings.Repeat("x", 60)+".", 4) + "test"} {
				verify(t, must(m.Leaf("a", policy.Name(host), time.Now())), c.root.chain, host, time.Now())
			}
		})
	}
}

func TestLeavesFollowTheClock(t *testing.T) {
	s, now := newSeed(newKey(), nil), time.Now()
	m := s.minter(t)
	first := must(m.Leaf("a", "api.test", now))
	verify(t, first, s.chain, "api.test", now.Add(-300*day)) // a guest from an old snapshot
	if must(m.Leaf("b", "api.test", now.Add(day))) != first {
		t.Error("the leaf is not reused")
	}
	verify(t, must(m.Leaf("a", "api.test", now.Add(399*day))), s.chain, "api.test", now.Add(399*day))
	if _, err := m.Leaf("a", "api.test", now.Add(401*day)); err == nil || !strings.Contains(err.Error(), "the CA expired") {
		t.Errorf("after the CA's end: %v", err)
	}
}

func TestOnlyNewNamesCountTowardsASubjectsRate(t *testing.T) {
	m, now := newSeed(newKey(), nil).minter(t), time.Now()
	var connections sync.WaitGroup
	for range 500 {
		connections.Go(func() {
			if _, err := m.Leaf("noisy", "api.test", now); err != nil {
				t.Error(err)
			}
		})
	}
	connections.Wait()

	minted := 1
	for ; minted < 1000; minted++ {
		if _, err := m.Leaf("noisy", policy.Name(fmt.Sprint(minted, ".test")), now); errors.Is(err, authority.ErrTooFast) {
			break
		}
	}
	if minted != 200 {
		t.Errorf("%d names at once, want 200", minted)
	}
	must(m.Leaf("noisy", "api.test", now))
	must(m.Leaf("quiet", "other.test", now))
	must(m.Leaf("noisy", "later.test", now.Add(time.Second)))
}

func TestTheCacheIsBoundedAndPaidFor(t *testing.T) {
	account := budget.New(256*budget.MiB, nil).Account(budget.Relays)
	m, now := must(authority.NewMinter(must(authority.Generate(time.Now())), account)), time.Now()
	first, size := must(m.Leaf("a", "first.test", now)), 0
	for n := range 1024 {
		size += len(must(m.Leaf(fmt.Sprint(n), policy.Name(fmt.Sprint(n, ".test")), now)).Certificate[0])
	}
	if must(m.Leaf("a", "first.test", now)) == first || account.Held() < budget.Bytes(size) {
		t.Errorf("the oldest leaf is still there, or %s do not pay for %d bytes", account.Held(), size)
	}
}

func TestASidecarsCASurvivesItsFile(t *testing.T) {
	now := time.Now()
	made := must(authority.Generate(now))
	read := must(authority.Decode(must(made.Encode()), now))
	exported := filepath.Join(t.TempDir(), "new", "ca.pem")
	check(made.Export(exported))
	verify(t, must(must(authority.NewMinter(read, nil)).Leaf("pod", "api.test", now)), must(os.ReadFile(exported)), "api.test", now)
}

// The fixture's key was made for this test, and nothing trusts its certificate.
func TestTheStoredFormat(t *testing.T) {
	stored, then := must(os.ReadFile("testdata/v1.json")), time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	if again := must(must(authority.Decode(stored, then)).Encode()); !bytes.Equal(again, stored) {
		t.Errorf("it is written back as %s", again)
	}
	if _, err := authority.Decode([]byte(`{"v":2,"key":{}}`), then); !errors.Is(err, authority.ErrUnknownVersion) {
		t.Errorf("a later version: %v", err)
	}
	if _, err := authority.Decode(stored[:len(stored)-30], then); err == nil || errors.Is(err, authority.ErrUnknownVersion) {
		t.Errorf("a file that was cut: %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(must(os.ReadFile("testdata/v1.json")))
	f.Fuzz(func(t *testing.T, data []byte) {
		then := time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
		if ca, err := authority.Decode(data, then); err == nil && ca.Check(then) != nil {
			t.Fatal("an invalid CA was accepted")
		}
	})
}

func TestExportReplacesWhatTheWorkloadLeft(t *testing.T) {
	ca, ours := must(authority.Generate(time.Now())), filepath.Join(t.TempDir(), "state")
	check(os.WriteFile(ours, []byte("untouched"), 0o600))
	for name, leave := range map[string]func(path string) error{
		"a file":             func(path string) error { return os.WriteFile(path, []byte("old"), 0o400) },
		"a link to our file": func(path string) error { return os.Symlink(ours, path) },
		"a link to a folder": func(path string) error { return os.Symlink(filepath.Dir(ours), path) },
		"a pipe":             func(path string) error { return syscall.Mkfifo(path, 0o600) },
		"a folder with a link": func(path string) error {
			check(os.Mkdir(path, 0o700))
			return os.Symlink(filepath.Dir(ours), filepath.Join(path, "link"))
		},
	} {
		path := filepath.Join(t.TempDir(), "ca.pem")
		check(leave(path))
		check(ca.Export(path))
		block, rest := pem.Decode(must(os.ReadFile(path)))
		if mode := must(os.Lstat(path)).Mode(); mode != 0o644 || block.Type != "CERTIFICATE" || len(rest) > 0 {
			t.Errorf("%s: mode %s, a %s and %q", name, mode, block.Type, rest)
		}
		if len(must(os.ReadDir(filepath.Dir(path)))) != 1 || string(must(os.ReadFile(ours))) != "untouched" {
			t.Errorf("%s: another file was written", name)
		}
	}
}

func TestOriginRoots(t *testing.T) {
	inFolder, extra, stranger := newSeed(newKey(), nil), newSeed(newKey(), nil), newSeed(newKey(), nil)
	extraFile := filepath.Join(extra.folder(t), "tls.crt")
	trusts := func(roots *x509.CertPool, s *seed) bool {
		_, err := s.certificate.Verify(x509.VerifyOptions{Roots: roots})
		return err == nil
	}
	if roots := must(authority.OriginRoots(inFolder.folder(t), extraFile)); !trusts(roots, inFolder) || !trusts(roots, extra) || trusts(roots, stranger) {
		t.Error("want the folder's and the extra root, and no other")
	}
	if !trusts(must(authority.OriginRoots("", extraFile)), extra) || trusts(must(authority.OriginRoots("", "")), extra) {
		t.Error("want the extra root beside the system's only when it is given")
	}
	for want, paths := range map[string][2]string{
		"no readable PEM certificate": {t.TempDir(), ""},
		"no such file":                {"", filepath.Join(t.TempDir(), "none")},
		"tls.key holds no PEM":        {"", filepath.Join(filepath.Dir(extraFile), "tls.key")},
	} {
		if _, err := authority.OriginRoots(paths[0], paths[1]); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
