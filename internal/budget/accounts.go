package budget

import (
	"maps"
	"slices"
)

// Uses lists every use, in alphabetical order.
func Uses() []Use { return slices.Sorted(maps.Keys(shares)) }
