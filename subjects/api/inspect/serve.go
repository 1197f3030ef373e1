package inspect

import (
	"net/http"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/api"
)

// route serves a question. It refuses parameters that it does not know, so that a misspelt
// filter is not ignored. answer finds the others under the names given here.
func route[T any](answer func(*http.Request) (T, error), parameters ...string) http.HandlerFunc {
	return routeWithBody(func(_ http.ResponseWriter, r *http.Request) (T, error) { return answer(r) }, parameters...)
}

// routeWithBody is route for a question that has a body to be read.
func routeWithBody[T any](answer func(http.ResponseWriter, *http.Request) (T, error), parameters ...string) http.HandlerFunc {
	return serve(func(w http.ResponseWriter, r *http.Request) (none T, _ error) {
		query, unknown, err := api.ParseQuery(r.URL.RawQuery, parameters...)
		if err != nil {
			return none, err
		}
		if len(unknown) > 0 {
			return none, api.Invalid("%s: unknown parameter", policy.Quote(unknown[0]))
		}
		r = r.Clone(r.Context())
		r.URL.RawQuery, r.Form = query.Encode(), query
		return answer(w, r)
	})
}

// change serves a route that changes something. perform must honour Options.DryRun.
func change[T any](perform func(http.ResponseWriter, *http.Request, api.Options) (T, error), parameters ...string) http.HandlerFunc {
	return serve(func(w http.ResponseWriter, r *http.Request) (none T, _ error) {
		options, err := api.ParseOptions(r, parameters...)
		if err != nil {
			return none, err
		}
		return perform(w, r, options)
	})
}

func serve[T any](answer func(http.ResponseWriter, *http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, err := answer(w, r)
		if err != nil {
			api.WriteError(w, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = writeJSON(w, body) // a client that has gone needs no answer
	}
}
