// Package api holds the HTTP routes of both profiles. A handler decodes, calls
// package subjects and encodes; it decides nothing. docs/openapi.yaml describes
// every route, and a test holds the two together.
package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"unicode"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/configs"
	"fastlet-egress/subjects/state"
)

const maxBodySize = 1 << 20

// handler leaves it to WriteError to answer an error.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		WriteError(w, err)
	}
}

// WriteError answers with one line of plain text, and the status that err calls for.
func WriteError(w http.ResponseWriter, err error) { http.Error(w, oneLine(err.Error()), statusOf(err)) }

// refusal is an error that knows its status.
type refusal struct {
	status int
	error
}

func refuse(status int, format string, args ...any) error {
	return refusal{status, fmt.Errorf(format, args...)}
}

// Invalid is an error that WriteError answers with 400.
func Invalid(format string, args ...any) error { return refuse(http.StatusBadRequest, format, args...) }

func statusOf(err error) int {
	var refused refusal
	switch {
	case errors.As(err, &refused):
		return refused.status
	case errors.Is(err, subjects.ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, subjects.ErrNotFound), errors.Is(err, configs.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, subjects.ErrConflict), errors.Is(err, configs.ErrReadOnly), errors.Is(err, configs.ErrFull),
		errors.As(err, new(*budget.ExceededError)):
		return http.StatusConflict
	case errors.Is(err, subjects.ErrPrecondition):
		return http.StatusPreconditionFailed
	case errors.Is(err, subjects.ErrUnavailable), errors.Is(err, state.ErrStopping), errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

func oneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, strings.ReplaceAll(text, "\n", "; "))
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.ContentLength <= maxBodySize {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodySize))
		if err == nil {
			return body, nil
		} else if !errors.As(err, new(*http.MaxBytesError)) {
			return nil, Invalid("reading the body: %w", err)
		}
	}
	return nil, Invalid("a body has at most %d bytes", maxBodySize)
}

// parseBody answers any error of parse with 400.
func parseBody[T any](w http.ResponseWriter, r *http.Request, parse func([]byte) (T, error)) (value T, err error) {
	body, err := readBody(w, r)
	if err != nil {
		return value, err
	}
	if value, err = parse(body); err != nil {
		return value, Invalid("%w", err)
	}
	return value, nil
}

func readJSON[T any](w http.ResponseWriter, r *http.Request, fields policy.Fields) (T, error) {
	return parseBody(w, r, func(body []byte) (value T, err error) {
		err = policy.DecodeJSON(body, &value, fields)
		return value, err
	})
}

// ReadJSON decodes a request's body, in which an unknown field is an error.
func ReadJSON[T any](w http.ResponseWriter, r *http.Request) (T, error) {
	return readJSON[T](w, r, policy.KnownFields)
}

// reply always returns nil: once the status is out, a failure has nobody to go to.
func reply[T any](w http.ResponseWriter, status int, body T) error {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(encodeJSON(body))
	return nil
}

func encodeJSON[T any](value T) []byte {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // the types of our replies always encode
	return policy.EscapeJSON(text.Bytes())
}
