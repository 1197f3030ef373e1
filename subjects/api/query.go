package api

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// The query parameters of the routes that change something.
const (
	DryRun          = "dryRun"
	DropEstablished = "dropEstablished"
)

// maxNamedParameters keeps the warnings about a long query short.
const maxNamedParameters = 10

var separators = strings.NewReplacer("-", "", "_", "")

func plainSpelling(name string) string {
	return strings.ToLower(separators.Replace(strings.TrimSpace(name)))
}

// ParseQuery returns the known parameters of a query under their proper names, however they were
// spelt, and the names of the others. Unlike URL.Query, it drops nothing that it cannot read.
func ParseQuery(raw string, known ...string) (query url.Values, unknown []string, err error) {
	given, err := url.ParseQuery(raw)
	if err != nil {
		return nil, nil, Invalid("query: %v", err)
	}
	query = url.Values{}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		at := slices.IndexFunc(known, func(proper string) bool { return plainSpelling(proper) == plainSpelling(name) })
		if at < 0 {
			unknown = append(unknown, name)
			continue
		}
		query[known[at]] = append(query[known[at]], given[name]...)
	}
	return query, unknown, nil
}

// Remarks are the fields that the reply to any change may have.
type Remarks struct {
	DryRun   bool     `json:"dryRun,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
}

// Options are what the query of a change asks for.
type Options struct {
	DryRun, DropEstablished bool

	unknown []string
}

// ParseOptions reads the query of a change. Every change takes DryRun; more names what else this one takes.
func ParseOptions(r *http.Request, more ...string) (Options, error) {
	query, unknown, err := ParseQuery(r.URL.RawQuery, append([]string{DryRun}, more...)...)
	if err != nil {
		return Options{}, err
	}
	options := Options{unknown: unknown}
	if options.DryRun, err = readSwitch(query, DryRun); err != nil {
		return Options{}, err
	}
	options.DropEstablished, err = readSwitch(query, DropEstablished)
	return options, err
}

// readSwitch refuses a value that is misspelt, missing or contradicted. Taken as false, such a
// value would apply a change that was meant as a trial, or leave flows that were meant to end.
func readSwitch(query url.Values, name string) (on bool, err error) {
	for i, text := range query[name] {
		value, err := policy.ParseSwitch(text)
		switch {
		case err != nil:
			return false, Invalid("%s: %w", name, err)
		case strings.TrimSpace(text) == "" && name != DropEstablished: // released clients may leave that one blank
			return false, Invalid("%s: has no value; want true or false", name)
		case i > 0 && value != on:
			return false, Invalid("%s: given as both true and false", name)
		}
		on = value
	}
	return on, nil
}

// Remarks returns the warnings about the query, followed by those about the change itself.
func (o Options) Remarks(warnings ...string) Remarks {
	remarks := Remarks{DryRun: o.DryRun}
	for _, name := range o.unknown[:min(len(o.unknown), maxNamedParameters)] {
		remarks.Warnings = append(remarks.Warnings, fmt.Sprintf("the query parameter %s is unknown on this route, and was ignored", policy.Quote(name)))
	}
	if unnamed := len(o.unknown) - maxNamedParameters; unnamed > 0 {
		remarks.Warnings = append(remarks.Warnings, fmt.Sprintf("%d more query parameters are unknown", unnamed))
	}
	remarks.Warnings = append(remarks.Warnings, warnings...)
	return remarks
}

// change serves a route that changes something. It must honour Options.DryRun.
type change func(http.ResponseWriter, *http.Request, Options) error

// changing reads a change's options before anything else happens. more is as for ParseOptions.
func changing(serve change, more ...string) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		options, err := ParseOptions(r, more...)
		if err != nil {
			return err
		}
		return serve(w, r, options)
	}
}

// deleted answers a deletion with 204. A dry run or an unknown parameter needs a body, and gets 200.
func deleted(w http.ResponseWriter, options Options, warnings ...string) error {
	if options.DryRun || len(options.unknown) > 0 {
		return reply(w, http.StatusOK, options.Remarks(warnings...))
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}
