package policy_test

import (
	"errors"
	"net/url"
	"path"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

func TestRequestPatterns(t *testing.T) {
	p := must(policy.ParseRequestPattern([]string{" get", "POST", "GET"}, []string{"/repo.git*", " /a/*/b ", "/exact", "/exact"}))
	if !slices.Equal(p.Methods, []string{"GET", "POST"}) || len(p.Paths) != 3 {
		t.Errorf("normalised to %v", p)
	}
	for request, want := range map[string]bool{
		"GET /repo.git": true, "POST /repo.git/x": true, "GET /a/*/b": true, "GET /exact": true,
		"HEAD /exact": false, "get /exact": false, "GET /exact/": false, "GET /Exact": false, "GET /a/x/b": false, "GET /%65xact": false,
	} {
		if method, path, _ := strings.Cut(request, " "); p.Matches(method, path) != want {
			t.Errorf("%s: want %t", request, want)
		}
	}
	for _, c := range []struct {
		methods, paths []string
		want           bool
	}{
		{nil, nil, true}, {[]string{"PUT"}, nil, false}, {nil, []string{"/re*"}, true}, {nil, []string{"/repo.git/x"}, true},
		{nil, []string{"/exact*"}, true}, {nil, []string{"/exact/*"}, false}, {nil, []string{"/repo"}, false},
	} {
		if other := (policy.RequestPattern{Methods: c.methods, Paths: c.paths}); p.Overlaps(other) != c.want || other.Overlaps(p) != c.want {
			t.Errorf("overlap with %v: want %t", other, c.want)
		}
	}
	if _, err := policy.ParseRequestPattern(nil, []string{"/", "secret"}); err == nil || !strings.HasPrefix(err.Error(), "paths[1]: ") || strings.Contains(err.Error(), "secret") {
		t.Errorf("a relative path gives %v", err)
	}
}

var guardedPaths = map[string]bool{
	"/": true, "/@scope%2fname": true, "/a%252Fb": true, "/a/./b//c": true, "/a..b/...": true, "/v1..v2": true, "/100%": true, "/%zz": true,
	"/a/../b": false, "/a/..": false, "/a/%2e%2E/b": false, "/a/.%252e/b": false, "/a%2f..%2fb": false, "/a/..;x/b": false, "/a/..%3bx/b": false,
	"/a/..%3f": false, "/a/..%00": false, `/a\b`: false, "/a%5cb": false, "/%zz/%2e%2e/b": false, "/a/%%32e%%32e/b": false, "/a/.%2e": false,
	"/%" + strings.Repeat("25", 9) + "41": true, "/%" + strings.Repeat("25", 10) + "41": false,
}

func TestThePathGuard(t *testing.T) {
	for raw, passes := range guardedPaths {
		if err := policy.GuardPath(raw, nil); (err == nil) != passes {
			t.Errorf("%s: %v", raw, err)
		}
	}
	if err := policy.GuardPath("/%61dmin", func(decoded string) bool { return decoded != "/admin" }); !errors.Is(err, policy.ErrAmbiguousPath) {
		t.Errorf("a path that decodes into another binding gives %v", err)
	}
	for raw, passes := range map[string]bool{"/bot1%3Aa/x": true, "/a%2Fb": false, "/a%252fb": false, "/../x": false} {
		if err := policy.GuardSubstitutedPath(raw); (err == nil) != passes {
			t.Errorf("substituted %s: %v", raw, err)
		}
	}
}

func FuzzGuardPath(f *testing.F) {
	for raw := range guardedPaths {
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		const prefix = "/us/repo/"
		seen := prefix + rest
		if policy.GuardPath(seen, nil) != nil {
			return
		}
		// However often an origin decodes and cleans the path, it stays under its prefix.
		for range 20 {
			if cleaned := path.Clean(strings.ReplaceAll(seen, `\`, "/")) + "/"; !strings.HasPrefix(cleaned, prefix) {
				t.Fatalf("%q passes, and can become %q", rest, cleaned)
			}
			var err error
			if seen, err = url.PathUnescape(seen); err != nil {
				return
			}
		}
	})
}
