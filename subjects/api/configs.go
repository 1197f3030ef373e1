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
	mux.Handle("GET /sandbox-configs/{id...}", handler(func(w http.ResponseWriter, r *http.Request) error {
		if c, found := set.Get(r.PathValue("id")); found {
			return reply(w, http.StatusOK, c)
		}
		return configs.ErrNotFound
	}))
	mux.Handle("PUT /sandbox-configs/{id...}", changing(func(w http.ResponseWriter, r *http.Request, options Options) error {
		c, err := parseBody(w, r, func(body []byte) (configs.Config, error) { return configs.Parse(r.PathValue("id"), body) })
		if err != nil {
			return err
		}
		put := set.Put
		if options.DryRun {
			put = set.CheckPut
		}
		created, err := put(c)
		if err != nil {
			return err
		}
		return reply(w, createdOrOK(created), configReply{c, options.Remarks()})
	}))
	mux.Handle("DELETE /sandbox-configs/{id...}", changing(func(w http.ResponseWriter, r *http.Request, options Options) error {
		remove := set.Delete
		if options.DryRun {
			remove = set.CheckDelete
		}
		if err := remove(r.PathValue("id")); err != nil {
			return err
		}
		return deleted(w, options)
	}))
}

type configReply struct {
	configs.Config
	Remarks
}
