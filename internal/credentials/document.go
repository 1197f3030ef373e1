// Package credentials is the credential vault of one subject: the document that
// describes it, and what it does to a request and to the reply.
//
// A Vault is immutable. This package stores nothing and accepts no connection. Its only
// I/O is the Exchanger's, which asks a resolver for the headers of an exchange credential.
// No error quotes a secret.
package credentials

import (
	"errors"
	"slices"
)

// Document is a vault as the API carries it. Marshalling it hides the secrets; see Reveal.
type Document struct {
	Credentials []Credential `json:"credentials"`
	Bindings    []Binding    `json:"bindings"`
}

// Credential is a named secret, or the place to get one.
type Credential struct {
	Name   string `json:"name"`
	Source Source `json:"source"`
}

// Source has a Value if it is inline, and an Endpoint if it is an exchange.
type Source struct {
	Type     SourceType `json:"type,omitempty"`
	Value    Secret     `json:"value,omitzero"`
	Endpoint string     `json:"endpoint,omitempty"`
}

// SourceType says where a credential comes from. Empty means Inline.
type SourceType string

// The types of source.
const (
	Inline   SourceType = "inline"
	Exchange SourceType = "exchange"
)

// Binding says which requests get which credentials.
type Binding struct {
	Name  string `json:"name"`
	Match Match  `json:"match"`
	Auth  Auth   `json:"auth"`
}

// Match selects requests. A request must match one item of each list.
type Match struct {
	Schemes []string `json:"schemes"`
	Ports   []int    `json:"ports,omitempty"` // deprecated: checked, and then discarded
	Hosts   []string `json:"hosts"`
	Methods []string `json:"methods"`
	Paths   []string `json:"paths"`
}

// Auth says how credentials go into a request.
type Auth struct {
	Type          AuthType       `json:"type,omitempty"`
	Credential    string         `json:"credential,omitempty"`
	Name          string         `json:"name,omitempty"` // of the header, for APIKey
	Headers       []CustomHeader `json:"headers,omitempty"`
	Substitutions []Substitution `json:"substitutions,omitempty"`
}

// AuthType is a way to send a credential. It is empty for an exchange credential.
type AuthType string

// The types of auth.
const (
	Bearer        AuthType = "bearer"
	Basic         AuthType = "basic"
	APIKey        AuthType = "apiKey"
	CustomHeaders AuthType = "customHeaders"
	Passthrough   AuthType = "passthrough"
)

// CustomHeader sets a header to a credential's value.
type CustomHeader struct {
	Name       string `json:"name"`
	Credential string `json:"credential"`
}

// Substitution replaces a placeholder with a credential's value.
type Substitution struct {
	Credential  string    `json:"credential"`
	Placeholder string    `json:"placeholder"`
	In          []Surface `json:"in"`
}

// Surface is a part of a request in which placeholders are replaced.
type Surface string

// The surfaces.
const (
	InPath   Surface = "path"
	InQuery  Surface = "query"
	InHeader Surface = "header"
	InBody   Surface = "body"
)

// ParseDocument checks the syntax and the fields. Compile checks the rest.
func ParseDocument(data []byte) (doc Document, err error) {
	err = decodeStrictly(data, &doc)
	return doc, err
}

// ParseReplacement reads the body of a PUT: a document, and perhaps the revision that it must replace.
func ParseReplacement(data []byte) (doc Document, expected *int64, err error) {
	var body struct {
		Credentials      []Credential `json:"credentials"`
		Bindings         []Binding    `json:"bindings"`
		ExpectedRevision *int64       `json:"expectedRevision"`
		Revision         *int64       `json:"revision"`
	}
	if err := decodeStrictly(data, &body); err != nil {
		return doc, nil, err
	}
	expected = body.ExpectedRevision
	if expected == nil {
		expected = body.Revision
	}
	if body.Revision != nil && *body.Revision != *expected {
		return doc, nil, errors.New("revision: differs from expectedRevision")
	}
	return Document{body.Credentials, body.Bindings}, expected, nil
}

// Revealed is a document that marshals with its secrets. It is for the vault's
// own GET route and its record, and for nothing else.
type Revealed struct {
	Credentials []revealedCredential `json:"credentials"`
	Bindings    []Binding            `json:"bindings"`
}

type revealedCredential struct {
	Name   string `json:"name"`
	Source struct {
		Type     SourceType `json:"type,omitempty"`
		Value    string     `json:"value,omitempty"`
		Endpoint string     `json:"endpoint,omitempty"`
	} `json:"source"`
}

// Reveal returns the document with its secrets. Neither list is nil.
func (d Document) Reveal() Revealed {
	revealed := Revealed{make([]revealedCredential, len(d.Credentials)), append([]Binding{}, d.Bindings...)}
	for i, credential := range d.Credentials {
		out, source := &revealed.Credentials[i], credential.Source
		out.Name = credential.Name
		out.Source.Type, out.Source.Value, out.Source.Endpoint = source.Type, source.Value.Reveal(), source.Endpoint
	}
	return revealed
}

func (d Document) clone() Document {
	return Document{slices.Clone(d.Credentials), slices.Clone(d.Bindings)}
}
