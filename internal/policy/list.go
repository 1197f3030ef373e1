package policy

import (
	"iter"
	"net/netip"
	"slices"
	"unsafe"
)

// List is a set of targets that remembers where each was written. It is immutable,
// and the zero value is empty.
//
// Each file's targets are indexed apart. The lists of two revisions can thus share
// a feed that has not changed.
type List struct{ files []*listFile }

type listFile struct {
	name    string
	entries int
	size    ListSize

	v4      spanTable[addr4]
	v6      spanTable[addr6]
	names   nameTable
	starred nameIndex // its ranks are line numbers
}

// ListSize is what a list's memory depends on.
type ListSize struct {
	Heap   int // in bytes
	Hosts  int // single addresses
	Ranges int // of two or more addresses
}

// Plus adds two sizes.
func (s ListSize) Plus(other ListSize) ListSize {
	return ListSize{s.Heap + other.Heap, s.Hosts + other.Hosts, s.Ranges + other.Ranges}
}

// Large reports whether a file of this size is worth kernel sets of its own, which can
// stay in place while other files change. Each such set costs a new flow one more lookup.
func (s ListSize) Large() bool { return s.Hosts+s.Ranges >= 1024 }

func (s *ListSize) count(from, to netip.Addr) {
	if from == to {
		s.Hosts++
	} else {
		s.Ranges++
	}
}

// starredOverhead is what a map entry adds to the bytes of a starred pattern.
const starredOverhead = 64

// ListBuilder collects the targets of a List. The zero value is ready.
type ListBuilder struct {
	files     []*listFile
	size      ListSize
	countOnly bool
}

// Add appends a target written at file:number.
func (b *ListBuilder) Add(target Target, file string, number int) {
	if len(b.files) == 0 || b.files[len(b.files)-1].name != file {
		b.files = append(b.files, &listFile{name: file})
	}
	f, line := b.files[len(b.files)-1], uint32(number)
	from, to := target.Addrs.From(), target.Addrs.To()
	f.entries++
	switch {
	case !target.IsName():
		b.size.count(from, to)
		if from.Is4() {
			b.size.Heap += f.v4.add(span[addr4]{pack4(from), pack4(to), line}, b.countOnly)
		} else {
			b.size.Heap += f.v6.add(span[addr6]{from.As16(), to.As16(), line}, b.countOnly)
		}
	case target.Pattern.HasStar():
		b.size.Heap += len(target.Pattern.Name) + starredOverhead
		if !b.countOnly {
			f.starred.add(target.Pattern, line)
		}
	default:
		b.size.Heap += f.names.add(target.Pattern, line, b.countOnly)
	}
}

// Size is at least that of the List which the targets so far would make.
func (b *ListBuilder) Size() ListSize { return b.size }

// CountOnly lets go of the targets. From then on Add only increases Size, so that the
// caller can say how large a list would be that does not fit in memory.
func (b *ListBuilder) CountOnly() { b.files, b.countOnly = nil, true }

// List finishes the list and empties the builder.
func (b *ListBuilder) List() List { return b.ListWithPauses(func() {}) }

// ListWithPauses is List for background work. It calls pause after each millisecond or so.
func (b *ListBuilder) ListWithPauses(pause func()) List {
	const stepsPerPause = 8192
	steps := 0
	step := func() {
		steps++
		if steps%stepsPerPause == 0 {
			pause()
		}
	}
	list := List{b.files}
	if b.countOnly {
		list = List{}
	}
	*b = ListBuilder{}
	for _, f := range list.files {
		f.size.Heap = int(unsafe.Sizeof(*f)) + f.v4.finish(step) + f.v6.finish(step) + f.names.finish(step)
		for pattern := range f.starred.all() {
			f.size.Heap += len(pattern.Name) + starredOverhead
		}
		alone := List{[]*listFile{f}}
		for addrs := range alone.Ranges() {
			f.size.count(addrs.From(), addrs.To())
			step()
		}
	}
	return list
}

// JoinLists returns the union of lists, and shares their memory.
func JoinLists(lists ...List) (joined List) {
	for _, l := range lists {
		joined.files = append(joined.files, l.files...)
	}
	return joined
}

// Files is the reverse of JoinLists: it yields a list for each file, with the file's name.
func (l *List) Files() iter.Seq2[string, List] {
	return func(yield func(string, List) bool) {
		for i, f := range l.files {
			if !yield(f.name, List{l.files[i : i+1]}) {
				return
			}
		}
	}
}

// Same reports whether two lists share all their memory. Lists that were built apart never do.
func (l *List) Same(other List) bool { return slices.Equal(l.files, other.files) }

// Size adds up the files. Within a file, addresses that touch count as one range.
func (l *List) Size() (size ListSize) {
	for _, f := range l.files {
		size = size.Plus(f.size)
	}
	return size
}

// Len is the number of targets that were added, repeats included.
func (l *List) Len() (entries int) {
	for _, f := range l.files {
		entries += f.entries
	}
	return entries
}

// HasNames reports whether any target is a name pattern.
func (l *List) HasNames() bool { return slices.ContainsFunc(l.files, (*listFile).hasNames) }

func (f *listFile) hasNames() bool { return len(f.names.records) > 0 || f.starred.len() > 0 }

func (f *listFile) place(line uint32) Place { return Place{File: f.name, Number: int(line)} }

// MatchName returns the place of the first pattern that matches name.
func (l *List) MatchName(name Name) (Place, bool) {
	return l.Covers(Pattern{Name: name})
}

// Covers returns the place of the first pattern that matches all that p matches.
func (l *List) Covers(p Pattern) (Place, bool) {
	for _, f := range l.files {
		if line, found := f.covering(p); found {
			return f.place(line), true
		}
	}
	return Place{}, false
}

func (f *listFile) covering(p Pattern) (line uint32, found bool) {
	line, found = f.names.covering(p)
	if f.starred.len() == 0 {
		return line, found
	}
	if starredLine, ok := f.starred.covering(p); ok && (!found || starredLine < line) {
		return starredLine, true
	}
	return line, found
}

// Patterns yields each distinct name pattern with its first place, in no order.
func (l *List) Patterns() iter.Seq2[Pattern, Place] {
	return func(yield func(Pattern, Place) bool) {
		for i, f := range l.files {
			for _, patterns := range []iter.Seq2[Pattern, uint32]{f.names.all(), f.starred.all()} {
				for pattern, line := range patterns {
					repeat := slices.ContainsFunc(l.files[:i], func(earlier *listFile) bool { return earlier.holds(pattern) })
					if !repeat && !yield(pattern, f.place(line)) {
						return
					}
				}
			}
		}
	}
}

func (f *listFile) holds(p Pattern) bool {
	_, plain := f.names.find(p)
	_, starred := f.starred.exact[p.Name]
	return plain || starred
}
