package api

import (
	"bytes"
	"io"
	"net/http"
	"strings"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/configs"
)

// listConfigs encodes one config at a time, because the whole list can have many megabytes.
func listConfigs(w http.ResponseWriter, list []configs.Config) {
	w.Header().Set("Content-Type", "application/json")
	_, _ = io.WriteString(w, `{"configs":[`) // a client that has gone needs no answer
	for i, c := range list {
		if i > 0 {
			_, _ = io.WriteString(w, ",")
		}
		_, _ = w.Write(bytes.TrimSpace(encodeJSON(c)))
	}
	_, _ = io.WriteString(w, "]}\n")
}

// checkConfigPath sees the id before the mux does, which would answer ".." with a redirect.
func checkConfigPath(next http.Handler) http.Handler {
	return handler(func(w http.ResponseWriter, r *http.Request) error {
		if id, isConfig := strings.CutPrefix(r.URL.Path, "/sandbox-configs/"); isConfig {
			if err := policy.CheckConfigID(id); err != nil {
				return Invalid("id: %w", err)
			}
		}
		next.ServeHTTP(w, r)
		return nil
	})
}

func configRoutes(mux *http.ServeMux, set *configs.Set) {
	mux.Handle("GET /sandbox-configs", handler(func(w http.ResponseWriter, _ *http.Request) error {
		listConfigs(w, set.List())
		return nil
	}))
	one := func(method string, handle func(w http.ResponseWriter, r *http.Request, id string) error) {
		mux.Handle(method+" /sandbox-configs/{id...}", handler(func(w http.ResponseWriter, r *http.Request) error {
			return handle(w, r, r.PathValue("id"))
		}))
	}
	one(http.MethodGet, func(w http.ResponseWriter, _ *http.Request, id string) error {
		if c, found := set.Get(id); found {
			return reply(w, http.StatusOK, c)
		}
		return configs.ErrNotFound
	})
	one(http.MethodPut, func(w http.ResponseWriter, r *http.Request, id string) error {
		body, err := readBody(w, r)
		if err != nil {
			return err
		}
		c, err := configs.Parse(id, body)
		if err != nil {
			return Invalid("%w", err)
		}
		created, err := set.Put(c)
		if err != nil {
			return err
		}
		return reply(w, createdOrOK(created), c)
	})
	one(http.MethodDelete, func(w http.ResponseWriter, _ *http.Request, id string) error {
		if err := set.Delete(id); err != nil {
			return err
		}
		return noContent(w)
	})
}
