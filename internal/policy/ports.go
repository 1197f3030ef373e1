package policy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// PortRange is the ports Low to High, both included.
type PortRange struct{ Low, High uint16 }

// ParsePortRange reads "443" or "8000-9000".
func ParsePortRange(text string) (PortRange, error) {
	low, high, isRange := strings.Cut(text, "-")
	if !isRange {
		high = low
	}
	from, lowErr := strconv.ParseUint(strings.TrimSpace(low), 10, 16)
	to, highErr := strconv.ParseUint(strings.TrimSpace(high), 10, 16)
	switch {
	case lowErr != nil || highErr != nil || from == 0:
		return PortRange{}, fmt.Errorf("%s: want a port or a low-high range, within 1 to 65535", Quote(text))
	case from > to:
		return PortRange{}, fmt.Errorf("%s: the low end of a range comes first", Quote(text))
	}
	return PortRange{uint16(from), uint16(to)}, nil
}

func (r PortRange) String() string {
	if r.Low == r.High {
		return strconv.Itoa(int(r.Low))
	}
	return fmt.Sprintf("%d-%d", r.Low, r.High)
}

// MarshalJSON writes a single port as a number, and a range as "low-high".
func (r PortRange) MarshalJSON() ([]byte, error) {
	if r.Low == r.High {
		return json.Marshal(r.Low)
	}
	return json.Marshal(r.String())
}

// UnmarshalJSON reads a port as a number, or a range as "low-high".
func (r *PortRange) UnmarshalJSON(data []byte) (err error) {
	var text string
	if json.Unmarshal(data, &text) == nil && strings.Contains(text, "-") {
		*r, err = ParsePortRange(text)
		return err
	}
	number, err := strconv.Atoi(string(data))
	switch {
	case err != nil:
		return fmt.Errorf(`want a whole number without quotes, or a range such as "8000-9000", got %s`, Quote(string(data)))
	case number < 1 || number > math.MaxUint16:
		return fmt.Errorf("%d is outside 1 to 65535", number)
	}
	*r = PortRange{uint16(number), uint16(number)}
	return nil
}

// Ports is a set of ports: sorted ranges that neither overlap nor touch.
type Ports []PortRange

// MergePorts makes a set of ranges given in any order.
func MergePorts(ranges ...PortRange) Ports {
	var set Ports
	for _, r := range slices.SortedFunc(slices.Values(ranges), func(a, b PortRange) int { return cmp.Compare(a.Low, b.Low) }) {
		if last := len(set) - 1; last >= 0 && int(r.Low) <= int(set[last].High)+1 {
			set[last].High = max(set[last].High, r.High)
		} else {
			set = append(set, r)
		}
	}
	return set
}

// PortsOf makes a set of single ports.
func PortsOf(ports ...uint16) Ports {
	ranges := make([]PortRange, len(ports))
	for i, port := range ports {
		ranges[i] = PortRange{port, port}
	}
	return MergePorts(ranges...)
}

// Contains reports whether port is in the set.
func (p Ports) Contains(port uint16) bool {
	at, _ := slices.BinarySearchFunc(p, port, func(r PortRange, port uint16) int { return cmp.Compare(r.High, port) })
	return at < len(p) && p[at].Low <= port
}

// Each yields every port in the set.
func (p Ports) Each(yield func(uint16) bool) {
	for _, r := range p {
		for port := int(r.Low); port <= int(r.High); port++ {
			if !yield(uint16(port)) {
				return
			}
		}
	}
}

// Count is the number of ports in the set.
func (p Ports) Count() int {
	count := 0
	for _, r := range p {
		count += int(r.High-r.Low) + 1
	}
	return count
}

// Intersect returns the ports that are in both sets.
func (p Ports) Intersect(other Ports) Ports {
	var both Ports
	for len(p) > 0 && len(other) > 0 {
		if low, high := max(p[0].Low, other[0].Low), min(p[0].High, other[0].High); low <= high {
			both = append(both, PortRange{low, high})
		}
		if p[0].High < other[0].High {
			p = p[1:]
		} else {
			other = other[1:]
		}
	}
	return both
}

// Without returns the ports of p that are not in other.
func (p Ports) Without(other Ports) Ports { return p.Intersect(other.Complement()) }

// Complement returns the ports from 1 to 65535 that are not in the set.
func (p Ports) Complement() Ports {
	var rest Ports
	next := 1
	for _, r := range p {
		if int(r.Low) > next {
			rest = append(rest, PortRange{uint16(next), r.Low - 1})
		}
		next = int(r.High) + 1
	}
	if next <= math.MaxUint16 {
		rest = append(rest, PortRange{uint16(next), math.MaxUint16})
	}
	return rest
}

func (p Ports) String() string {
	texts := make([]string, len(p))
	for i, r := range p {
		texts[i] = r.String()
	}
	return strings.Join(texts, ", ")
}
