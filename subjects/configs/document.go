package configs

import (
	"encoding/json"
	"errors"
	"fmt"

	"fastlet-egress/internal/policy"
)

// MaxDocumentSize leaves room for a full policy and plenty beside it.
const MaxDocumentSize = 256 << 10

// Config is a document that has been checked. It is immutable.
type Config struct {
	ID          string `json:"id"`
	Name        string `json:"name"`
	Description string `json:"description"`

	// Config holds network_policy, and whatever else the platform keeps there.
	Config json.RawMessage `json:"config"`

	// ReadOnly marks a config that comes from the operator's rules.
	ReadOnly bool `json:"readOnly,omitempty"`

	policy *policy.Policy // nil in a Set
}

// Policy is the config's network_policy.
func (c Config) Policy() *policy.Policy {
	if c.policy == nil {
		c.policy, _ = compile(c.Config) // it has compiled before
	}
	return c.policy
}

// Parse reads the document of one config. An error names the field at fault.
// It takes what a GET returned, so a client can edit that and put it back.
func Parse(id string, data []byte) (Config, error) {
	if len(data) > MaxDocumentSize {
		return Config{}, fmt.Errorf("a config has at most %d bytes, got %d", MaxDocumentSize, len(data))
	}
	return parse(id, data)
}

// parse sets no limit on size, as a document may grow a little when it is stored.
func parse(id string, data []byte) (Config, error) {
	if err := policy.CheckConfigID(id); err != nil {
		return Config{}, fmt.Errorf("id: %w", err)
	}
	var c Config
	if err := policy.DecodeJSON(data, &c, policy.KnownFields); err != nil {
		return Config{}, err
	}
	if c.ID != "" && c.ID != id {
		return Config{}, fmt.Errorf("id: %s is not the id that the config is saved under", policy.Quote(c.ID))
	}
	c.ID, c.ReadOnly = id, false
	var err error
	if c.policy, err = compile(c.Config); err != nil {
		return Config{}, err
	}
	return c, nil
}

func compile(config json.RawMessage) (*policy.Policy, error) {
	var inner struct {
		NetworkPolicy repeatable `json:"network_policy"`
	}
	if len(config) == 0 || config[0] != '{' {
		return nil, errors.New("config: want an object with a network_policy")
	}
	if err := policy.DecodeJSON(config, &inner, policy.AnyFields); err != nil {
		return nil, fmt.Errorf("config.%w", err)
	}
	if inner.NetworkPolicy.times > 1 {
		return nil, errors.New("config.network_policy: given twice")
	}
	p, err := policy.ParseField(inner.NetworkPolicy.last)
	if err != nil {
		return nil, fmt.Errorf("config.network_policy: %w", err)
	}
	if p.Dialect() == policy.ConfigRef {
		return nil, errors.New("config.network_policy: sandbox_config_id: a config cannot name another")
	}
	return p, nil
}

// repeatable counts how often a field is given. Of two policies in a document
// that is returned untouched, a reader could believe the one that is not enforced.
type repeatable struct {
	last  json.RawMessage
	times int
}

func (r *repeatable) UnmarshalJSON(data []byte) error {
	r.times++
	return r.last.UnmarshalJSON(data)
}
