package credentials

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// ErrWrongRevision means that a patch was written for another revision.
var ErrWrongRevision = errors.New("expectedRevision does not match the vault's revision")

// Patch is the body of the sidecar's PATCH.
type Patch struct {
	ExpectedRevision *int64              `json:"expectedRevision"`
	Credentials      Changes[Credential] `json:"credentials"`
	Bindings         Changes[Binding]    `json:"bindings"`
}

// Changes are applied in the order delete, replace, add. A name may appear only once.
type Changes[T named] struct {
	Add     []T      `json:"add"`
	Replace []T      `json:"replace"`
	Delete  []string `json:"delete"`
}

type named interface{ name() string }

func (c Credential) name() string { return strings.TrimSpace(c.Name) }
func (b Binding) name() string    { return strings.TrimSpace(b.Name) }

// ParsePatch checks the syntax and the fields.
func ParsePatch(data []byte) (patch Patch, err error) {
	err = decodeStrictly(data, &patch)
	return patch, err
}

// Patch returns the vault's next revision, checked as a whole as Compile does.
func (v *Vault) Patch(patch Patch) (*Vault, error) {
	if expected := patch.ExpectedRevision; expected != nil && *expected != v.revision {
		return nil, fmt.Errorf("%w, which is %d", ErrWrongRevision, v.revision)
	}
	doc := v.Document()
	var err error
	if doc.Credentials, err = patch.Credentials.apply(doc.Credentials); err != nil {
		return nil, fmt.Errorf("credentials.%w", err)
	}
	if doc.Bindings, err = patch.Bindings.apply(doc.Bindings); err != nil {
		return nil, fmt.Errorf("bindings.%w", err)
	}
	next, err := Compile(doc, v.revision+1, v.options)
	if err != nil {
		return nil, nameEntry(err, doc)
	}
	for name, c := range next.credentials {
		if before := v.credentials[name]; before != nil && indexOf(patch.Credentials.Replace, name) < 0 {
			c.revision = before.revision
		}
	}
	return next, nil
}

func indexOf[T named](list []T, name string) int {
	return slices.IndexFunc(list, func(entry T) bool { return entry.name() == name })
}

// apply changes the list in place.
func (c Changes[T]) apply(list []T) ([]T, error) {
	if len(c.Add) > max(maxCredentials, maxBindings) {
		return nil, errors.New("add: more than a vault may have")
	}
	touched := map[string]bool{}
	find := func(operation string, i int, name string, mustExist bool) (int, error) {
		at := indexOf(list, name)
		switch {
		case touched[name]:
			return 0, fmt.Errorf("%s: another operation has the same name", item(operation, i))
		case mustExist && at < 0:
			return 0, fmt.Errorf("%s: the vault has no entry of that name", item(operation, i))
		case !mustExist && at >= 0:
			return 0, fmt.Errorf("%s: the vault already has an entry of that name", item(operation, i))
		}
		touched[name] = true
		return at, nil
	}
	for i, name := range c.Delete {
		at, err := find("delete", i, strings.TrimSpace(name), true)
		if err != nil {
			return nil, err
		}
		list = slices.Delete(list, at, at+1)
	}
	for i, entry := range c.Replace {
		at, err := find("replace", i, entry.name(), true)
		if err != nil {
			return nil, err
		}
		list[at] = entry
	}
	for i, entry := range c.Add {
		if _, err := find("add", i, entry.name(), false); err != nil {
			return nil, err
		}
		list = append(list, entry)
	}
	return list, nil
}

// nameEntry puts names for the indexes in an error about a patched document, which the caller has never seen.
func nameEntry(err error, doc Document) error {
	var pairs []string
	for i, c := range doc.Credentials {
		pairs = append(pairs, item("credentials", i), "credentials["+policy.Quote(c.name())+"]")
	}
	for i, b := range doc.Bindings {
		pairs = append(pairs, item("bindings", i), "bindings["+policy.Quote(b.name())+"]")
	}
	return errors.New(strings.NewReplacer(pairs...).Replace(err.Error()))
}
