package kube

import (
	"context"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// MaxConfigMaps is as many full ConfigMaps as one revision has room for.
const MaxConfigMaps = overlay.MaxTotalSize >> 20

// Config says what to watch, and how to reach the API server.
type Config struct {
	ConfigMaps []Name
	// Server is the API server's host and port.
	Server string
	// TokenDir holds the files token and ca.crt. Both may be replaced at any time.
	TokenDir string
	// Dial opens every connection.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Instance, usually the pod's name, signs the Events.
	Instance string
	// Memory is charged for the ConfigMaps' content, and for decoding it. It may be nil.
	Memory *budget.Account
}

// Name identifies a ConfigMap.
type Name struct{ Namespace, Name string }

func (n Name) String() string { return n.Namespace + "/" + n.Name }

const (
	label         = `[a-z0-9]([-a-z0-9]*[a-z0-9])?`
	maxNamespace  = 63
	maxObjectName = 253
)

var qualifiedName = regexp.MustCompile(`^` + label + `/` + label + `(\.` + label + `)*$`)

// ParseNames reads a comma-separated list of namespace/name.
func ParseNames(list string) ([]Name, error) {
	var names []Name
	for item := range strings.SplitSeq(list, ",") {
		item = strings.TrimSpace(item)
		if item == "" {
			continue
		}
		var name Name
		name.Namespace, name.Name, _ = strings.Cut(item, "/")
		switch {
		case !qualifiedName.MatchString(item) || len(name.Namespace) > maxNamespace || len(name.Name) > maxObjectName:
			return nil, fmt.Errorf("%s: want namespace/name, in lower case", policy.Quote(item))
		case slices.Contains(names, name):
			return nil, fmt.Errorf("%s is listed twice", name)
		case len(names) == MaxConfigMaps:
			return nil, fmt.Errorf("more than %d ConfigMaps are listed", MaxConfigMaps)
		}
		names = append(names, name)
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("%s: want namespace/name", policy.Quote(list))
	}
	return names, nil
}
