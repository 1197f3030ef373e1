package policy

import (
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// The limits of one RequestPattern.
const (
	MaxMethods      = 64
	MaxPaths        = 1024
	MaxMethodLength = 64
	MaxPathLength   = 4096
)

// RequestPattern selects HTTP requests by method and path, for a credential binding or an
// HTTP rule. An empty list matches everything.
type RequestPattern struct {
	Methods []string `json:"methods,omitempty"` // in upper case
	Paths   []string `json:"paths,omitempty"`   // a final "*" makes a prefix; any other "*" is literal
}

// ParseRequestPattern normalises both lists, and drops their duplicates. An error starts
// with the item at fault, as in "paths[2]: ", and never quotes it.
func ParseRequestPattern(methods, paths []string) (p RequestPattern, err error) {
	if p.Methods, err = normalise("methods", methods, MaxMethods, parseMethod); err != nil {
		return p, err
	}
	p.Paths, err = normalise("paths", paths, MaxPaths, parsePathPattern)
	return p, err
}

func normalise(field string, texts []string, limit int, parse func(string) (string, error)) (list []string, _ error) {
	if len(texts) > limit {
		return nil, fmt.Errorf("%s: at most %d items, got %d", field, limit, len(texts))
	}
	seen := map[string]bool{}
	for i, text := range texts {
		value, err := parse(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", item(field, i), err)
		}
		if !seen[value] {
			seen[value] = true
			list = append(list, value)
		}
	}
	return list, nil
}

func parseMethod(text string) (string, error) {
	if text == "" || len(text) > MaxMethodLength {
		return "", fmt.Errorf("a method has 1 to %d characters", MaxMethodLength)
	}
	return strings.ToUpper(text), nil
}

func parsePathPattern(text string) (string, error) {
	if !strings.HasPrefix(text, "/") || len(text) > MaxPathLength {
		return "", fmt.Errorf(`a path starts with "/" and has at most %d bytes`, MaxPathLength)
	}
	return text, nil
}

// Matches reports whether the pattern covers a request. path is as the client sent it:
// not decoded, and without the query.
func (p RequestPattern) Matches(method, path string) bool {
	if len(p.Methods) > 0 && !slices.Contains(p.Methods, method) {
		return false
	}
	return len(p.Paths) == 0 || slices.ContainsFunc(p.Paths, func(pattern string) bool { return matchesPath(pattern, path) })
}

func matchesPath(pattern, path string) bool {
	if prefix, isPrefix := strings.CutSuffix(pattern, "*"); isPrefix {
		return strings.HasPrefix(path, prefix)
	}
	return pattern == path
}

// Overlaps reports whether some request matches both patterns.
func (p RequestPattern) Overlaps(other RequestPattern) bool {
	sameMethod := func(a, b string) bool { return a == b }
	// Two patterns share a path if one matches the shortest path of the other.
	sharePath := func(a, b string) bool {
		return matchesPath(a, strings.TrimSuffix(b, "*")) || matchesPath(b, strings.TrimSuffix(a, "*"))
	}
	return anyPair(p.Methods, other.Methods, sameMethod) && anyPair(p.Paths, other.Paths, sharePath)
}

// anyPair is also true if a list is empty, which stands for everything.
func anyPair(left, right []string, test func(a, b string) bool) bool {
	for _, a := range left {
		if slices.ContainsFunc(right, func(b string) bool { return test(a, b) }) {
			return true
		}
	}
	return len(left) == 0 || len(right) == 0
}

// The refusals of the path guard. Their texts are OpenSandbox's.
var (
	ErrAmbiguousPath            = errors.New("request path contains ambiguous segments")
	ErrAmbiguousSubstitutedPath = errors.New("request path contains ambiguous substituted segments")
)

// maxDecodings is how many times the path guard decodes a path before it gives up.
const maxDecodings = 10

// GuardPath refuses a path that an origin could read as another path than the one that was
// matched. Proxies and frameworks each decode a path once more, so it is decoded until it
// no longer changes. No round may show a ".." segment or a backslash. sameMatch, unless it
// is nil, is asked for each decoded round whether it still matches what the raw path matched.
func GuardPath(raw string, sameMatch func(decoded string) bool) error {
	path := raw
	for range maxDecodings + 1 {
		if canLeaveItsPrefix(path) {
			break
		}
		decoded := percentDecode(path)
		if decoded == path {
			return nil
		}
		if sameMatch != nil && !sameMatch(decoded) {
			break
		}
		path = decoded
	}
	return ErrAmbiguousPath
}

// GuardSubstitutedPath is the guard for a path into which a secret has been substituted.
// It also refuses an encoded slash.
func GuardSubstitutedPath(raw string) error {
	slashes := strings.Count(raw, "/")
	if GuardPath(raw, func(decoded string) bool { return strings.Count(decoded, "/") == slashes }) != nil {
		return ErrAmbiguousSubstitutedPath
	}
	return nil
}

// canLeaveItsPrefix finds a backslash or a ".." segment. Servlet containers end a segment's
// name at ";", and a server that parses a decoded path again ends it at "?", "#" or NUL.
func canLeaveItsPrefix(path string) bool {
	for segment := range strings.SplitSeq(path, "/") {
		rest, hasDots := strings.CutPrefix(segment, "..")
		if hasDots && (rest == "" || strings.ContainsAny(rest[:1], ";?#\x00")) {
			return true
		}
	}
	return strings.Contains(path, `\`)
}

// percentDecode leaves an invalid escape as it is, as lenient servers do. url.PathUnescape
// would give up on the whole path, and so hide the valid escapes beside it.
func percentDecode(path string) string {
	if !strings.Contains(path, "%") {
		return path
	}
	decoded := make([]byte, 0, len(path))
	for i := 0; i < len(path); i++ {
		var value [1]byte
		if path[i] == '%' && i+2 < len(path) {
			if _, err := hex.Decode(value[:], []byte(path[i+1:i+3])); err == nil {
				decoded = append(decoded, value[0])
				i += 2
				continue
			}
		}
		decoded = append(decoded, path[i])
	}
	return string(decoded)
}
