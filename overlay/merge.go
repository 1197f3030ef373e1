package overlay

import (
	"bytes"
	"strings"
)

// Merge adds one ConfigMap's key to a revision that is made of several, and
// returns the name that it got, or "" for an empty repeat. The origin is "namespace/name".
//
// A key that is there already becomes "key@namespace/name" and stays a file of
// its own, so it keeps its encoding and its line numbers. The slash tells such a
// name from that of any real file.
func (f Files) Merge(origin, key string, data []byte) string {
	if len(bytes.TrimSpace(f[key])) > 0 && IsKey(key) {
		if len(bytes.TrimSpace(data)) == 0 {
			return ""
		}
		key += "@" + origin
	}
	f[key] = data
	return key
}

// plainKey undoes the renaming of Merge.
func plainKey(key string) string {
	if plain, origin, _ := strings.Cut(key, "@"); strings.Contains(origin, "/") {
		return plain
	}
	return key
}

// addsUp reports whether two files of this kind mean their union. Two port caps
// do not: the second would widen the first.
func (k keyKind) addsUp() bool {
	return k != portCapKey && k != switchKey && k != configKey
}
