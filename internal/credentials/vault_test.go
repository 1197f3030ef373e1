package credentials

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

func badDocuments() map[string]string {
	source := func(fields string) string { return `{"credentials":[{"name":"a","source":{` + fields + `}}]}` }
	match := func(fields string) string { return documentOf(bindingOf("b", fields, bearer)) }
	auth := func(fields string) string { return documentOf(bindingOf("b", onAPI, fields)) }
	bad := map[string]string{
		``:                                     "invalid JSON",
		`{} {}`:                                "invalid JSON",
		`null`:                                 "document: want an object",
		`{"revision":1}`:                       "revision: unknown field",
		source(`"value":s3cret`):               "invalid JSON at byte",
		source("\"value\":\"\xff\""):           "invalid JSON: the document is not UTF-8",
		source(`"value":["s3cret"]`):           "credentials[0].source.value: want a string",
		source(`"value":"a","Value":"s3cret"`): "credentials[0].source.value: given twice",
		source(`"value":""`):                   "credentials[0].source.value: cannot be empty",
		source(`"type":"s3cret"`):              "credentials[0].source.type:",
		source(`"value":"` + strings.Repeat(secret, 10000) + `"`):                               "credentials[0].source.value: has more than",
		source(`"value":"` + strings.Repeat(secret, 200000) + `"`):                              "invalid JSON: the document has more than",
		source(`"value":"s3cret","endpoint":"unix:///a"`):                                       "credentials[0].source.endpoint:",
		source(`"type":"exchange","value":"s3cret","endpoint":"unix:///a"`):                     "credentials[0].source.value:",
		source(`"type":"exchange","endpoint":"https://me:s3cret@resolver.test"`):                "credentials[0].source.endpoint: want",
		`{"credentials":[{"name":" "}]}`:                                                        "credentials[0].name:",
		`{"credentials":[{"name":"a","source":{"value":"x"}},{"name":" a"}]}`:                   "credentials[1].name: another",
		`{"bindings":[` + strings.Repeat("{},", maxBindings) + `{}]}`:                           "bindings: a vault has at most",
		`{"bindings":[` + strings.Repeat("{},", 100000) + `{}]}`:                                "bindings[32766]: a document has at most",
		documentOf(bindingOf("b", onAPI, bearer), bindingOf("b", `"hosts":["b.test"]`, bearer)): "bindings[1].name: another",

		match(``):                               "bindings[0].match.hosts: cannot be empty",
		match(onAPI + `,"method":["GET"]`):      "bindings[0].match.method: unknown field",
		match(onAPI + `,"schemes":["ftp"]`):     "bindings[0].match.schemes[0]:",
		match(onAPI + `,"ports":[8443]`):        "bindings[0].match.ports:",
		match(onAPI + `,"ports":[4.5]`):         "bindings[0].match.ports[0]: want a whole number",
		match(onAPI + `,"methods":["GET"," "]`): "bindings[0].match.methods[1]:",
		match(onAPI + `,"paths":["s3cret"]`):    "bindings[0].match.paths[0]:",

		auth(`"type":"s3cret"`):                                 "bindings[0].auth.type:",
		auth(`"type":"bearer","credential":"s3cret"`):           "bindings[0].auth.credential: names no",
		auth(`"type":"bearer","credential":"lines"`):            "bindings[0].auth.credential: its value has a control",
		auth(`"type":"basic","credential":"signer"`):            "bindings[0].auth.credential: an exchange",
		auth(`"credential":"tok"`):                              "bindings[0].auth.credential: without a type",
		auth(`"credential":"signer","name":"X"`):                "bindings[0].auth.type: required",
		auth(`"type":"passthrough","credential":"tok"`):         "bindings[0].auth.type:",
		auth(`"type":"apiKey","credential":"tok"`):              "bindings[0].auth.name:",
		auth(`"type":"apiKey","credential":"tok","name":"a b"`): "bindings[0].auth.name:",
		auth(`"type":"apiKey","credential":"tok","name":"TE"`):  "bindings[0].auth.name: Te cannot",
		auth(`"type":"customHeaders"`):                          "bindings[0].auth.headers:",
		auth(`"type":"customHeaders","headers":[{"name":"a","credential":"tok"},{"name":"A","credential":"tok"}]`): "bindings[0].auth.headers[1].name: given twice",
		auth(substituting("tok", " ", `"body"`)):     "bindings[0].auth.substitutions[0].placeholder:",
		auth(substituting("tok", "K", ``)):           "bindings[0].auth.substitutions[0].in: cannot",
		auth(substituting("tok", "K", `"cookie"`)):   "bindings[0].auth.substitutions[0].in[0]:",
		auth(substituting("signer", "K", `"body"`)):  "bindings[0].auth.substitutions[0].credential: an exchange",
		auth(substituting("lines", "K", `"header"`)): "bindings[0].auth.substitutions[0].credential: its value",
		auth(bearer + `,"substitutions":[{"credential":"tok","placeholder":"K","in":["path"]},{"credential":"odd","placeholder":"K","in":["PATH"]}]`): "bindings[0].auth.substitutions[1].placeholder:",
	}
	for _, host := range []string{"localhost", "*.org", "192.0.2.1", "a.test:443", "a_b.test", "-a.test", "a.*.test", "a*.b.test", "bücher.test", strings.Repeat("a", 64) + ".test"} {
		bad[match(`"hosts":["`+host+`"]`)] = "bindings[0].match.hosts[0]:"
	}
	return bad
}

func TestABadDocumentNamesItsFieldAndNoValue(t *testing.T) {
	options := Options{Exchanger: newExchanger(t, ExchangerConfig{})}
	for text, want := range badDocuments() {
		_, err := tryCompile(text, options)
		wantError(t, err, want)
	}
}

func TestStateIsNormalisedAndHidesTheRest(t *testing.T) {
	v := vaultOf(t,
		bindingOf(" z ", `"hosts":[" API.test. ","api.test"],"schemes":["HTTP"],"ports":[443],"methods":["get","GET"],"paths":[" /v1/* "]`,
			`"type":"apiKey","name":"x-api-key","credential":" tok ","substitutions":[{"credential":"odd","placeholder":"K","in":["Body"]}]`),
		bindingOf("a", `"hosts":["*.b.test"]`, `"credential":"signer"`))
	same(t, asJSON(t, v.State()), `{"revision":1,"credentials":[{"name":"lines","sourceType":"inline","revision":1},{"name":"odd","sourceType":"inline","revision":1},`+
		`{"name":"signer","sourceType":"exchange","revision":1},{"name":"tok","sourceType":"inline","revision":1}],"bindings":[`+
		`{"name":"a","revision":1,"match":{"schemes":["https"],"hosts":["*.b.test"],"methods":["GET","POST","PUT","PATCH","DELETE"],"paths":["/*"]},"auth":{"credential":"signer"}},`+
		`{"name":"z","revision":1,"match":{"schemes":["http"],"hosts":["api.test"],"methods":["GET"],"paths":["/v1/*"]},"auth":{"type":"apiKey","name":"X-Api-Key"}}]}`)

	empty, err := tryCompile(`{"credentials":null}`, Options{})
	must(t, err)
	same(t, asJSON(t, empty.State()), `{"revision":1,"credentials":[],"bindings":[]}`)
	same(t, asJSON(t, empty.Document().Reveal()), `{"credentials":[],"bindings":[]}`)
}

func TestOnlyRevealShowsASecret(t *testing.T) {
	v := vaultOf(t, bindingOf("b", onAPI, bearer))
	in, err := v.Match(get("/"))
	must(t, err)
	for _, value := range []any{v, v.Document(), v.State(), in, in.Redactor(), struct{ hidden Document }{v.Document()}} {
		if shown := fmt.Sprintf("%v %+v %#v %s", value, value, value, value) + asJSON(t, value); strings.Contains(shown, secret) {
			t.Errorf("%T shows the secret: %s", value, shown)
		}
	}
	if revealed := asJSON(t, v.Document().Reveal()); !strings.Contains(revealed, `{"name":"tok","source":{"value":"s3cret"}}`) {
		t.Errorf("the source is not as it was delivered: %s", revealed)
	}
}

func TestAReplacementMayExpectARevision(t *testing.T) {
	for text, want := range map[string]string{`{}`: "null", `{"revision":0}`: "0", `{"expectedRevision":3}`: "3", `{"expectedRevision":3,"revision":3}`: "3"} {
		_, expected, err := ParseReplacement([]byte(text))
		must(t, err)
		same(t, asJSON(t, expected), want)
	}
	_, _, err := ParseReplacement([]byte(`{"expectedRevision":3,"revision":4}`))
	wantError(t, err, "revision:")
}

func TestAmbiguity(t *testing.T) {
	for _, c := range []struct {
		first, second string
		ambiguous     bool
	}{
		{onAPI, onAPI, true},
		{`"hosts":["*.a.test"]`, `"hosts":["*.b.a.test"]`, true},
		{onAPI + `,"paths":["/v1*"]`, onAPI + `,"paths":["/v1/x"]`, true},
		{`"hosts":["*.a.test"]`, `"hosts":["b.a.test"]`, false},
		{`"hosts":["*.a.test"]`, `"hosts":["*.ba.test"]`, false},
		{onAPI, onAPI + `,"schemes":["http"]`, false},
		{onAPI, onAPI + `,"methods":["HEAD"]`, false},
		{onAPI + `,"paths":["/v1/*"]`, onAPI + `,"paths":["/v2/*"]`, false},
	} {
		_, err := tryCompile(documentOf(bindingOf("a", c.first, bearer), bindingOf("b", c.second, bearer)), Options{Exchanger: newExchanger(t, ExchangerConfig{})})
		if c.ambiguous {
			wantError(t, err, "bindings[1].match: ambiguous")
		} else if err != nil {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestScopedMatches(t *testing.T) {
	options := Options{RequireScopedMatch: true, Exchanger: newExchanger(t, ExchangerConfig{})}
	compile := func(match string) error {
		_, err := tryCompile(documentOf(bindingOf("b", onAPI+match, bearer)), options)
		return err
	}
	must(t, compile(`,"methods":["GET"],"paths":["/v1/*"]`))
	wantError(t, compile(`,"paths":["/v1/*"]`), "bindings[0].match.methods: required")
	wantError(t, compile(`,"methods":["GET"]`), "bindings[0].match.paths: required")
	wantError(t, compile(`,"methods":["GET"],"paths":["/v1","/*"]`), "bindings[0].match.paths: required")
}

func TestCheckPolicy(t *testing.T) {
	v := vaultOf(t, bindingOf("b", `"hosts":["api.test","*.b.test"]`, bearer))
	rules := policy.Evaluator{Pod: new(policy.Pod), Overlay: new(policy.Overlay)}
	check := func(text string) ([]string, error) {
		rules.Policy = policy.MustParse(text)
		return v.CheckPolicy(rules)
	}
	for text, want := range map[string]int{`{"allow_out":["api.test","*.b.test"]}`: 0, `{"defaultAction":"allow"}`: 1} {
		warnings, err := check(text)
		must(t, err)
		same(t, len(warnings), want)
	}
	_, err := check(`{"allow_out":["api.test","b.test"]}`)
	wantError(t, err, `binding "b": match.hosts: *.b.test is not allowed`)

	var passed policy.ListBuilder
	passed.Add(policy.Target{Pattern: policy.Pattern{Name: "api.test"}}, "setting", 1)
	rules.Pod.Interception.PassThrough = passed.List()
	_, err = check(`{"defaultAction":"allow"}`)
	wantError(t, err, `binding "b": match.hosts: api.test is on the pass-through list`)
}

func TestBinds(t *testing.T) {
	v := vaultOf(t, bindingOf("a", `"hosts":["*.b.test"]`, bearer), bindingOf("b", onAPI+`,"schemes":["http"]`, bearer))
	same(t, []bool{v.Binds(true, "x.y.b.test"), v.Binds(false, "api.test"), v.HasHTTPS()}, []bool{true, true, true})
	same(t, []bool{v.Binds(true, "b.test"), v.Binds(false, "x.b.test"), v.Binds(true, "api.test"), vaultOf(t).HasHTTPS()}, make([]bool, 4))
}

func TestPatch(t *testing.T) {
	v := vaultOf(t, bindingOf("b", onAPI, bearer))
	before := asJSON(t, v.Document().Reveal())
	patch := func(v *Vault, text string) (*Vault, error) {
		parsed, err := ParsePatch([]byte(text))
		must(t, err)
		return v.Patch(parsed)
	}
	const tok = `{"name":"tok","source":{"value":"rotated"}}`
	for text, want := range map[string]string{
		`{"credentials":{"add":[` + tok + `]}}`:                        "credentials.add[0]: the vault already has",
		`{"credentials":{"delete":["tok"],"add":[` + tok + `]}}`:       "credentials.add[0]: another operation",
		`{"credentials":{"delete":["odd","s3cret"]}}`:                  "credentials.delete[1]: the vault has no",
		`{"bindings":{"replace":[` + bindingOf("c", "", "") + `]}}`:    "bindings.replace[0]: the vault has no",
		`{"credentials":{"delete":["tok"]}}`:                           `bindings["b"].auth.credential: names no`,
		`{"bindings":{"add":[` + bindingOf("c", onAPI, bearer) + `]}}`: `bindings["c"].match: ambiguous, as a request can match bindings["b"]`,
	} {
		_, err := patch(v, text)
		wantError(t, err, want)
	}
	if _, err := patch(v, `{"expectedRevision":0}`); !errors.Is(err, ErrWrongRevision) {
		t.Errorf("got %v", err)
	}

	next, err := patch(v, `{"expectedRevision":1,"credentials":{"delete":["lines","signer"],"replace":[`+tok+`],"add":[{"name":"new","source":{"value":"x"}}]}}`)
	must(t, err)
	next, err = patch(next, `{}`)
	must(t, err)
	same(t, next.State().Credentials, []CredentialState{{"new", Inline, 2}, {"odd", Inline, 1}, {"tok", Inline, 2}})
	same(t, next.State().Bindings[0].Revision, 3)
	r := get("/")
	_, err = rewrite(next, &r)
	must(t, err)
	same(t, r.Header.Get("Authorization"), "Bearer rotated")
	same(t, asJSON(t, v.Document().Reveal()), before)
}

// largeDocument has so many bindings, each with a credential of its own.
func largeDocument(count int, value string, auth func(name string) string) string {
	var credentials, bindings []string
	for i := range count {
		name := fmt.Sprint("c", i)
		credentials = append(credentials, fmt.Sprintf(`{"name":%q,"source":{"value":"%d%s"}}`, name, i, value))
		bindings = append(bindings, bindingOf(name, `"hosts":["`+name+`.test"]`, auth(name)))
	}
	return `{"credentials":[` + strings.Join(credentials, ",") + `],"bindings":[` + strings.Join(bindings, ",") + `]}`
}

func TestHeapBytesCoversALargeVault(t *testing.T) {
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools too
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	everywhere := func(name string) string { return substituting(name, "K", `"path","query","header","body"`) }
	for _, text := range []string{largeDocument(200, "x", everywhere), largeDocument(2, strings.Repeat("é ", 10000), everywhere)} {
		before := heap()
		v, err := tryCompile(text, Options{})
		must(t, err)
		if grown := heap() - before; grown > v.HeapBytes() || grown < v.HeapBytes()/4 {
			t.Errorf("the heap grew by %d bytes, and the estimate is %d", grown, v.HeapBytes())
		}
		runtime.KeepAlive(text)
	}
	_, err := tryCompile(largeDocument(30, strings.Repeat("é ", 10000), everywhere), Options{})
	wantError(t, err, "credentials: the bound values and their encodings")
}

// FuzzDocument checks that whatever is accepted can be read back and written again unchanged.
func FuzzDocument(f *testing.F) {
	f.Add(documentOf(bindingOf("a", onAPI, bearer), bindingOf("b", `"hosts":["*.b.test"]`, substituting("odd", "K", `"body"`))))
	for text := range badDocuments() {
		if len(text) < 2000 {
			f.Add(text)
		}
	}
	options := Options{Exchanger: newExchanger(f, ExchangerConfig{})}
	f.Fuzz(func(t *testing.T, text string) {
		v, err := tryCompile(text, options)
		if err != nil {
			if hasControl(err.Error()) {
				t.Fatalf("the error is %q", err)
			}
			return
		}
		stored := asJSON(t, v.Document().Reveal())
		again, err := tryCompile(stored, options)
		must(t, err)
		same(t, asJSON(t, again.Document().Reveal()), stored)
	})
}
