package credentials

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf8"
)

func TestEachAuthTypeReplacesTheClientsHeader(t *testing.T) {
	for auth, want := range map[string]http.Header{
		bearer:                              {"Authorization": {"Bearer s3cret"}},
		`"type":"basic","credential":"tok"`: {"Authorization": {"Basic s3cret"}},
		`"type":"passthrough"`:              {"Authorization": {"mine", "too"}},
		`"type":"apiKey","name":"authorization","credential":"tok"`: {"Authorization": {"s3cret"}},
		`"type":"customHeaders","headers":[{"name":"x-a","credential":"tok"},{"name":"x-b","credential":"odd"}]`: {
			"Authorization": {"mine", "too"}, "X-A": {"s3cret"}, "X-B": {`a b"/é`},
		},
	} {
		r := get("/")
		r.Header["Authorization"] = []string{"mine", "too"}
		_, err := rewrite(vaultOf(t, bindingOf("b", onAPI, auth)), &r)
		must(t, err)
		same(t, r.Header, want)
	}
}

func TestMatching(t *testing.T) {
	v := vaultOf(t,
		bindingOf("exact", `"hosts":["api.b.test"],"paths":["/v1/*","/repo.git*","/a*b"]`, bearer),
		bindingOf("admin", `"hosts":["api.b.test"],"paths":["/admin/*"]`, substituting("tok", "K", `"query"`)),
		bindingOf("any", `"hosts":["*.b.test"],"methods":["POST"]`, substituting("tok", "K", `"query"`)),
		bindingOf("clash", `"hosts":["*.b.test"],"methods":["PUT"]`, bearer),
		bindingOf("plain", onAPI+`,"schemes":["http"]`, bearer))
	for _, c := range []struct {
		request Request
		want    string
	}{
		{Request{true, "api.b.test", 443, "GET", "/v1/x?../..", nil}, "exact"},
		{Request{true, "api.b.test", 8443, "GET", "/repo.git/info", nil}, "exact"},
		{Request{true, "api.b.test", 443, "GET", "/a*b", nil}, "exact"},
		{Request{true, "api.b.test", 443, "GET", "/v1/@scope%2fname/%252F/.//", nil}, "exact"},
		{Request{true, "api.b.test", 443, "POST", "/v1/x", nil}, "exact any"},
		{Request{true, "x.y.b.test", 443, "POST", "/", nil}, "any"},
		{Request{false, "api.test", 80, "GET", "/", nil}, "plain"},

		{Request{true, "api.b.test", 443, "GET", "/axb", nil}, ""},
		{Request{true, "api.b.test", 443, "GET", "/V1/x", nil}, ""},
		{Request{true, "api.b.test", 443, "GET", "/v2/../v1/x", nil}, ""},
		{Request{true, "api.b.test", 443, "HEAD", "/v1/x", nil}, ""},
		{Request{true, "api.b.test", 80, "GET", "/v1/x", nil}, ""},
		{Request{false, "api.b.test", 80, "GET", "/v1/x", nil}, ""},
		{Request{false, "api.test", 443, "GET", "/", nil}, ""},
		{Request{true, "b.test", 443, "POST", "/", nil}, ""},

		{Request{true, "api.b.test", 443, "PUT", "/v1/x", nil}, ErrAmbiguousBinding.Text},
		{Request{true, "api.b.test", 443, "POST", "/admin/x", nil}, ErrAmbiguousBinding.Text},
		{Request{true, "api.b.test", 443, "GET", "/v1/%252e%252e/admin", nil}, ErrAmbiguousPath.Text},
		{Request{true, "api.b.test", 443, "GET", "/v1/%5c", nil}, ErrAmbiguousPath.Text},
		{Request{true, "api.b.test", 443, "POST", "/%61dmin/x", nil}, ErrAmbiguousPath.Text},
	} {
		var got string
		if in, err := v.Match(c.request); err != nil {
			got = err.Error()
		} else if in != nil {
			got = strings.Join(in.Bindings(), " ")
		}
		if got != c.want {
			t.Errorf("%+v: got %q, want %q", c.request, got, c.want)
		}
	}
}

func TestEachPlaceholderKeepsToItsSurfaces(t *testing.T) {
	v := vaultOf(t, bindingOf("b", onAPI, `"type":"passthrough","substitutions":[{"credential":"tok","placeholder":"_P","in":["path"]},
		{"credential":"odd","placeholder":"_Q","in":["query","header"]},{"credential":"tok","placeholder":"_QQ","in":["query"]},
		{"credential":"odd","placeholder":"s3","in":["query"]}]`))
	r := get("/_P/_Q?_P&_Q;_QQ")
	r.Header = http.Header{"X-Key": {"_P _Q", "_Q"}, "Content-Type": {"_Q"}, "Forwarded": {"_Q"}}
	in, err := rewrite(v, &r)
	must(t, err)
	same(t, r.Target, "/s3cret/_Q?_P&a%20b%22%2F%C3%A9;s3cret")
	same(t, r.Header, http.Header{"X-Key": {`_P a b"/é`, `a b"/é`}, "Content-Type": {`a b"/é`}, "Forwarded": {"_Q"}})
	same(t, in.WantsBody(r.Header, 10), false)
}

func TestARewrittenPathIsGuardedAgain(t *testing.T) {
	for _, c := range []struct{ credential, placeholder, target string }{{"odd", "K", "/K"}, {"tok", "K", "/a%2fb/K"}, {"tok", "/K", "/K"}} {
		r := get(c.target)
		if _, err := rewrite(vaultOf(t, bindingOf("b", onAPI, substituting(c.credential, c.placeholder, `"path"`))), &r); !errors.Is(err, ErrAmbiguousSubstituted) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestBodies(t *testing.T) {
	in, err := vaultOf(t, bindingOf("b", onAPI, substituting("odd", "K", `"body"`))).Match(get("/"))
	must(t, err)
	for contentType, want := range map[string]string{
		"Application/JSON; charset=utf-8": `<a b\"/\u00e9>`, "application/ld+json": `<a b\"/\u00e9>`,
		"application/x-www-form-urlencoded": "<a+b%22%2F%C3%A9>", "": `<a b"/é>`,
	} {
		header := http.Header{"Content-Type": {contentType}, "Content-Encoding": {"identity"}}
		got, err := in.RewriteBody(header, "<K>")
		must(t, err)
		same(t, got, want)
		same(t, in.WantsBody(header, -1) && in.WantsBody(header, MaxBodyBytes) && !in.WantsBody(header, MaxBodyBytes+1), true)
	}
	same(t, in.WantsBody(http.Header{"Content-Type": {"multipart/form-data; boundary=x"}}, 10), false)
	same(t, in.WantsBody(http.Header{"Content-Encoding": {"identity", "gzip"}}, 10), false)
	for _, body := range []string{"K\xff", "K" + strings.Repeat("x", MaxBodyBytes)} {
		if got, err := in.RewriteBody(http.Header{}, body); got != body || err != nil {
			t.Errorf("a body of %d bytes was changed: %v", len(body), err)
		}
	}
}

func TestPlaceholdersCannotBlowARequestUp(t *testing.T) {
	v := vaultOf(t, bindingOf("b", onAPI, substituting("tok", "K", `"query","header","body"`)))
	r := get("/?" + strings.Repeat("K", 8000))
	r.Header.Set("X-Key", strings.Repeat("K", 8000))
	in, headErr := rewrite(v, &r)
	_, bodyErr := in.RewriteBody(http.Header{}, strings.Repeat("K", MaxBodyBytes))
	if !errors.Is(headErr, ErrTooManyPlaceholders) || !errors.Is(bodyErr, ErrTooManyPlaceholders) {
		t.Errorf("got %v and %v", headErr, bodyErr)
	}
}

func TestHeadersAreRedacted(t *testing.T) {
	redactor := vaultOf(t, bindingOf("a", onAPI, bearer), bindingOf("b", `"hosts":["b.test"]`, substituting("odd", "KEYs", `"body"`))).Redactor()
	for _, echo := range []string{
		"s3cret", "Bearer s3cret", "KEYs", "KEYs3cret", `a b"/é`, "a%20b%22%2F%C3%A9", "a%20b%22%2f%c3%a9", "a+b%22%2F%C3%A9", `a b\"/\u00e9`, `a b\"/\u00E9`, `a b\"/é`,
	} {
		header := http.Header{"Echo": {"s3", "<" + echo + ">"}}
		redactor.Header(header)
		same(t, header["Echo"], []string{"s3", "<[REDACTED]>"})
	}
}

func TestABodyNeverShowsTheStartOfASecret(t *testing.T) {
	redactor := vaultOf(t, bindingOf("a", onAPI, bearer)).Redactor()
	pieces := func(last io.Reader) io.Reader {
		return redactor.Body(io.MultiReader(strings.NewReader("data: 1\n\n"), strings.NewReader("x s3c"), strings.NewReader("ret y s3cre"), last))
	}
	whole, _ := io.ReadAll(pieces(strings.NewReader("")))
	same(t, string(whole), "data: 1\n\nx [REDACTED] y s3cre")
	got, err := io.ReadAll(pieces(iotest.ErrReader(io.ErrUnexpectedEOF)))
	if string(got) != "data: 1\n\nx [REDACTED] y " || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a body that was cut gave %q, %v", got, err)
	}
}

// longestAt is what a matcher does, the slow way.
func longestAt(input string, texts []string) (longest int) {
	for _, text := range texts {
		if strings.HasPrefix(input, text) {
			longest = max(longest, len(text))
		}
	}
	return longest
}

// FuzzRedaction checks that exactly the bytes outside all secrets remain, however the input is cut.
func FuzzRedaction(f *testing.F) {
	f.Add("ab,abc,bcd,b", "xabcdabab", uint8(1))
	f.Add("aa,aab", "aaaaab aa a", uint8(3))
	f.Fuzz(func(t *testing.T, list, input string, size uint8) {
		texts := strings.Split(list, ",")
		var want strings.Builder
		for at, end := 0, 0; at < len(input); at++ {
			length := longestAt(input[at:], texts)
			if at >= end && length > 0 {
				want.WriteString(Redacted)
			} else if at >= end {
				want.WriteByte(input[at])
			}
			end = max(end, at+length)
		}
		half := len(texts) / 2
		redactor := Redactor{secrets: []*matcher{newMatcher(slices.Clone(texts[:half])), newMatcher(slices.Clone(texts[half:]))}}
		var pieces []io.Reader
		for piece := range slices.Chunk([]byte(input), 1+int(size)) {
			pieces = append(pieces, strings.NewReader(string(piece)))
		}
		streamed, err := io.ReadAll(redactor.Body(io.MultiReader(pieces...)))
		must(t, err)
		same(t, []string{redactor.Text(input), string(streamed)}, []string{want.String(), want.String()})
	})
}

// FuzzSubstitution compares with strings.Replacer, and decodes each encoding again.
func FuzzSubstitution(f *testing.F) {
	f.Add("K", "KK", `\u%\`, "K")
	f.Add("K", "KK", "KKK é\"\n\U0001F600+", "aKKKb")
	f.Fuzz(func(t *testing.T, short, long, value, text string) {
		if short == "" || len(long) <= len(short) || !utf8.ValidString(value) {
			return
		}
		s := newSubstituter(map[string]Secret{short: NewSecret(value), long: NewSecret(short)})
		if got, fits := s.replace(text, encodeRaw, MaxBodyGrowth); fits {
			same(t, got, strings.NewReplacer(long, short, short, value).Replace(text))
		}
		var fromJSON string
		must(t, json.Unmarshal([]byte(`"`+encodeJSON(value)+`"`), &fromJSON))
		fromPath, err := url.PathUnescape(encodeURL(value))
		must(t, err)
		same(t, []string{fromJSON, fromPath}, []string{value, value})
		if forms := formsOf(value); !slices.Contains(forms, encodeJSON(value)) || !slices.Contains(forms, encodeForm(value)) {
			t.Errorf("an encoding of %q would not be redacted", value)
		}
		if strings.ContainsAny(encodeURL(value), "/?#&=+; \r\n") {
			t.Errorf("%q has a delimiter", encodeURL(value))
		}
	})
}

func BenchmarkRequest(b *testing.B) {
	v := vaultOf(b, bindingOf("b", onAPI, bearer))
	reply := http.Header{"Content-Type": {"application/json"}, "Date": {"Fri, 01 May 2026 10:00:00 GMT"}, "Server": {"nginx"}}
	b.ReportAllocs()
	for b.Loop() {
		r := get("/v1/messages?beta=true")
		in, _ := rewrite(v, &r)
		in.Redactor().Header(reply)
	}
}
