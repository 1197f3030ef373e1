package e2e

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"

	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/verify/lab"
)

// spec is docs/openapi.yaml, and which of its responses have been seen.
type spec struct {
	*openapi3.T
	t    *testing.T
	mux  *http.ServeMux // finds the documented path of a request
	seen sync.Map       // of responseKey
}

type responseKey struct{ method, path, status string }

func loadSpec(t *testing.T) *spec {
	t.Helper()
	doc, err := openapi3.NewLoader().LoadFromFile(filepath.Join("..", "..", "docs", "openapi.yaml"))
	noError(t, err)
	noError(t, doc.Validate(t.Context()))
	s := &spec{T: doc, t: t, mux: http.NewServeMux()}
	for path := range doc.Paths.Map() {
		s.mux.Handle(path, http.NotFoundHandler())
	}
	return s
}

var pathParameter = regexp.MustCompile(`\{[^}]*\}`)

// each visits the operations that a listener serves, with "x" for each part of the path that varies.
func (s *spec) each(tag string, visit func(method, path string, operation *openapi3.Operation)) {
	for path, item := range s.Paths.Map() {
		for method, operation := range item.Operations() {
			if slices.Contains(operation.Tags, tag) {
				visit(method, pathParameter.ReplaceAllString(path, "x"), operation)
			}
		}
	}
}

// call makes a request, from any goroutine. The reply must have the wanted status
// and be as documented, and so must a request that succeeds.
func (s *spec) call(client *lab.Client, want int, method, target, body string, headers ...string) {
	s.t.Helper()
	reply := client.Call(method, target, body, headers...)
	if reply.Status != want {
		s.t.Errorf("%s %s %.200s: got %v, want %d", method, target, body, reply, want)
		return
	}
	request := httptest.NewRequest(method, target, strings.NewReader(body))
	request.Header.Set("Content-Type", "application/json")
	s.mux.ServeHTTP(httptest.NewRecorder(), request) // sets the pattern and its values
	item := s.Paths.Value(request.Pattern)
	if item == nil || item.GetOperation(method) == nil {
		s.t.Errorf("%s %s is not documented", method, target)
		return
	}
	input := &openapi3filter.RequestValidationInput{
		Request: request, PathParams: map[string]string{},
		Route:   &routers.Route{Spec: s.T, Path: request.Pattern, PathItem: item, Method: method, Operation: item.GetOperation(method)},
		Options: &openapi3filter.Options{IncludeResponseStatus: true, AuthenticationFunc: openapi3filter.NoopAuthenticationFunc},
	}
	for _, parameter := range item.Parameters {
		input.PathParams[parameter.Value.Name] = request.PathValue(parameter.Value.Name)
	}
	if want < http.StatusMultipleChoices {
		if err := openapi3filter.ValidateRequest(s.t.Context(), input); err != nil {
			s.t.Errorf("%s %s succeeds, yet by the document: %v", method, target, err)
		}
	}
	if err := openapi3filter.ValidateResponse(s.t.Context(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: input, Options: input.Options,
		Status: reply.Status, Header: reply.Header, Body: io.NopCloser(strings.NewReader(reply.Body)),
	}); err != nil {
		s.t.Errorf("%s %s: %v", method, target, err)
	}
	s.seen.Store(responseKey{method, request.Pattern, strconv.Itoa(want)}, true)
}

// callEach sends the same to each of a listener's operations that documents the status.
func (s *spec) callEach(client *lab.Client, tag string, want int, headers ...string) {
	var wg sync.WaitGroup
	s.each(tag, func(method, path string, operation *openapi3.Operation) {
		if operation.Responses.Status(want) != nil {
			wg.Go(func() { s.call(client, want, method, path, "", headers...) })
		}
	})
	wg.Wait()
}

// wantMethods asks a listener which methods each path takes.
func (s *spec) wantMethods(client *lab.Client, tag string, headers ...string) {
	s.t.Helper()
	documented := map[string][]string{}
	s.each(tag, func(method, path string, _ *openapi3.Operation) { documented[path] = append(documented[path], method) })
	if below, has := documented["/sandbox-configs/x"]; has {
		documented["/sandbox-configs"] = below // the mux redirects the other methods into the folder
	}
	for path, want := range documented {
		reply := client.Call(http.MethodOptions, path, nil, headers...)
		got := slices.DeleteFunc(strings.Split(reply.Header.Get("Allow"), ", "), func(method string) bool { return method == http.MethodHead })
		if slices.Sort(want); !slices.Equal(got, want) {
			s.t.Errorf("%s on the %s listener takes %v (%v), and %v are documented", path, tag, got, reply, want)
		}
	}
}

func (s *spec) wantAllSeen() {
	s.t.Helper()
	for path, item := range s.Paths.Map() {
		for method, operation := range item.Operations() {
			for status := range operation.Responses.Map() {
				if _, seen := s.seen.Load(responseKey{method, path, status}); !seen {
					s.t.Errorf("%s %s never answered with the documented %s", method, path, status)
				}
			}
		}
	}
}

var (
	// A ServeMux does not list its patterns, so they are read where they are registered.
	registration = regexp.MustCompile(`(?m)^.*(\.Handle(Func)?\(|path := range \[\]string).*$`)
	quotedPath   = regexp.MustCompile(`"[A-Z]* ?(/[^"]*)"`)
)

func TestEveryRegisteredPathIsDocumented(t *testing.T) {
	t.Parallel()
	shape := func(path string) string {
		if strings.HasSuffix(path, "/") {
			path += "{}"
		}
		return pathParameter.ReplaceAllString(path, "{}")
	}
	registered, documented := map[string]bool{}, map[string]bool{}
	for _, pattern := range []string{"subjects/api/*.go", "subjects/api/*/*.go", "cmd/egress/*.go"} {
		files, err := filepath.Glob(filepath.Join("..", "..", pattern))
		noError(t, err)
		for _, file := range slices.DeleteFunc(files, func(file string) bool { return strings.HasSuffix(file, "_test.go") }) {
			for _, line := range registration.FindAllString(strings.ReplaceAll(fileText(t, file), `"+Prefix+"`, inspect.Prefix), -1) {
				paths := quotedPath.FindAllStringSubmatch(line, -1)
				if len(paths) == 0 && !strings.Contains(line, ".Handle(path,") {
					t.Errorf("%s: cannot tell which path this registers: %s", file, line)
				}
				for _, path := range paths {
					registered[shape(path[1])] = true
				}
			}
		}
	}
	for path := range loadSpec(t).Paths.Map() {
		documented[shape(path)] = true
	}
	if !maps.Equal(registered, documented) {
		t.Errorf("registered: %v\ndocumented: %v", slices.Sorted(maps.Keys(registered)), slices.Sorted(maps.Keys(documented)))
	}
}
