package manual

import (
	"go/parser"
	"go/token"
	"path"
	"slices"
	"strings"
	"testing"
)

// mayImport is the direction that docs/architecture.md gives. The longest folder that holds a package speaks for it.
var mayImport = map[string][]string{
	"cmd":              {"cmd", "subjects", "nft", "dns", "proxy", "overlay", "internal"},
	"subjects/api":     {"subjects", "internal"},
	"subjects":         {"subjects/enforce", "subjects/vault", "subjects/state", "subjects/leases", "subjects/store", "subjects/devices", "internal"},
	"subjects/enforce": {"subjects/state", "subjects/leases", "subjects/devices", "nft", "internal"},
	"subjects/observe": {"subjects/state", "subjects/leases", "nft", "internal"},
	"subjects/refresh": {"subjects/state", "subjects/leases", "internal"},
	"subjects/state":   {"subjects/leases", "internal/policy", "internal/credentials"},
	"subjects/store":   {"subjects/state", "subjects/leases", "internal/policy", "internal/regularfile"},
	"subjects/vault":   {"subjects/state", "subjects/store", "internal"},
	"subjects/configs": {"subjects/store", "internal"},
	"subjects/devices": {"internal"},
	"subjects/leases":  {"internal/policy", "internal/budget"},
	"nft":              {"internal/policy", "internal/budget"},
	"dns":              {"internal"},
	"proxy":            {"proxy", "internal"},
	"overlay":          {"overlay", "internal"},
	"internal":         {"internal"},
	"internal/policy":  {"internal/budget"},
}

func within(name, folder string) bool { return name == folder || strings.HasPrefix(name, folder+"/") }

func TestImportsPointOneWay(t *testing.T) {
	t.Parallel()
	for _, name := range goFiles(t) {
		if strings.HasSuffix(name, "_test.go") || within(name, "verify") {
			continue
		}
		folder := path.Dir(name)
		for mayImport[folder] == nil && folder != "." {
			folder = path.Dir(folder)
		}
		file, err := parser.ParseFile(token.NewFileSet(), path.Join(root, name), nil, parser.ImportsOnly)
		must(t, err)
		for _, spec := range file.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "fastlet-egress/")
			switch {
			case ours && !slices.ContainsFunc(mayImport[folder], func(allowed string) bool { return within(imported, allowed) }):
				t.Errorf("%s imports %s, but %s may import only %q", name, imported, folder, mayImport[folder])
			case imported == "os/exec" && path.Dir(name) != "cmd/egress/commands": // --pool runs the admin's kubectl
				t.Errorf("%s imports os/exec, but the daemon starts no subprocess", name)
			}
		}
	}
}
