package credentials

import (
	"cmp"
	"slices"
)

// State is what may be read back of a vault. It has no value, endpoint or placeholder.
// Its lists are sorted by name, and never nil.
type State struct {
	Revision    int64             `json:"revision"`
	Credentials []CredentialState `json:"credentials"`
	Bindings    []BindingState    `json:"bindings"`
}

// CredentialState is a credential in a State.
type CredentialState struct {
	Name       string     `json:"name"`
	SourceType SourceType `json:"sourceType"`
	Revision   int64      `json:"revision"`
}

// BindingState is a binding in a State.
type BindingState struct {
	Name     string `json:"name"`
	Revision int64  `json:"revision"`
	Match    Match  `json:"match"`
	Auth     Auth   `json:"auth"` // only Type and Name or, for an exchange, Credential
}

// State returns the vault's read-back.
func (v *Vault) State() State {
	state := State{Revision: v.revision, Credentials: []CredentialState{}, Bindings: []BindingState{}}
	for _, c := range v.credentials {
		source := Inline
		if c.endpoint != nil {
			source = Exchange
		}
		state.Credentials = append(state.Credentials, CredentialState{c.Name, source, c.revision})
	}
	slices.SortFunc(state.Credentials, func(a, b CredentialState) int { return cmp.Compare(a.Name, b.Name) })
	for _, b := range v.bindings {
		auth := Auth{Type: b.Auth.Type, Name: b.Auth.Name}
		if b.exchange != nil {
			auth.Credential = b.exchange.Name
		}
		state.Bindings = append(state.Bindings, BindingState{b.Name, v.revision, b.Match, auth})
	}
	return state
}
