package lint

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// defaultName is the ConfigMap that OpenSandbox's pool mounts.
const defaultName = "egress-network-security-rules"

// Flat is a revision in the grammar of OpenSandbox's egress: one address, CIDR,
// name or port range a line. That egress takes any other line for a name that
// matches nothing, and reads no feeds, so it would silently enforce less.
type Flat struct {
	Metadata metadata
	Files    map[string]string

	// Lost says what the files cannot express.
	Lost []string
}

// Flatten rewrites the rules for OpenSandbox's egress. r.Overlay must not be nil.
func (r *Result) Flatten() Flat {
	o := r.Overlay
	flat := Flat{
		Metadata: metadata{cmp.Or(r.metadata.Name, defaultName), r.metadata.Namespace},
		Files:    map[string]string{overlay.KeyDeny: plainLines(&o.Deny), overlay.KeyAllow: plainLines(&o.Allow), overlay.KeyPortCap: ""},
	}
	for _, ports := range o.PortCap {
		flat.Files[overlay.KeyPortCap] += ports.String() + "\n"
	}
	if r.logSkip.Len() > 0 {
		flat.Files[overlay.KeyLogSkip] = plainLines(&r.logSkip)
	}

	lose := func(format string, args ...any) { flat.Lost = append(flat.Lost, fmt.Sprintf(format, args...)) }
	if open := openedByNames(o); len(open) > 0 && r.Kind != RuleFile {
		const shown = 24
		if len(open) > shown {
			open = append(open[:shown], fmt.Sprintf("and %d more", len(open)-shown))
		}
		lose("there, an allowed name opens internal addresses too; to keep those closed, add to deny.always the ones that no policy allows by address: %s", strings.Join(open, " "))
	}
	for _, stars := range []struct {
		list   *policy.List
		effect string
	}{{&o.Deny, "stay open"}, {&o.Allow, "are not allowed"}, {&r.logSkip, "are logged"}} {
		if rules := patternsOf(stars.list, func(p policy.Pattern, _ policy.Place) bool { return p.HasStar() }); len(rules) > 0 {
			lose(`%d rule(s) with "*" inside a label are left out, so their names %s unless you list them; the first is %s at %s`,
				len(rules), stars.effect, rules[0].Target, rules[0].Place)
		}
	}
	if o.Audit != nil {
		lose("the audit keys have no counterpart, and are left out: they deny nothing here either")
	}
	if r.flowLog {
		lose("%s has no counterpart: no flow will be logged", overlay.KeyFlowLog)
	}
	if o.Reject {
		lose("%s has no counterpart: denied connections will time out instead of being refused", overlay.KeyDenyAction)
	}
	if o.KeepLeases {
		lose("%s has no counterpart: every edit will drop all leases", overlay.KeyKeepLeases)
	}
	if o.Leasable.Len() > 0 {
		lose("%s has no counterpart, as names open any address that is not denied", overlay.KeyLeasable)
	}
	if o.DropEstablished {
		lose("%s has no counterpart: open flows will outlive a change that forbids them", overlay.KeyDropEstablished)
	}
	for _, id := range slices.Sorted(maps.Keys(r.Configs)) {
		lose("config.%s.json has no counterpart: its sandboxes need a policy with defaultAction and egress", id)
	}
	if o.Deny.HasNames() {
		lose("a denied name is refused only when it is asked for at the gateway: not behind a CNAME, at an outside resolver, or as an SNI")
	}
	size := 0
	for _, text := range flat.Files {
		size += len(text)
	}
	if size > maxConfigMapSize {
		lose("the files hold %d bytes, and a ConfigMap only %d: mount them in another way", size, maxConfigMapSize)
	}
	return flat
}

func plainLines(list *policy.List) string {
	var text strings.Builder
	for addrs := range list.Ranges() {
		for _, prefix := range addrs.Prefixes() {
			text.WriteString(prefix.String() + "\n")
		}
	}
	var names []string
	for pattern := range list.Patterns() {
		if !pattern.HasStar() {
			names = append(names, pattern.String()+"\n")
		}
	}
	slices.Sort(names)
	return text.String() + strings.Join(names, "")
}

// openedByNames lists the internal ranges that an allowed name would open under
// OpenSandbox's egress, and does not open here.
func openedByNames(o *policy.Overlay) []string {
	var open netipx.IPSetBuilder
	for _, addrs := range policy.InternalRanges() {
		open.AddRange(addrs)
	}
	for _, list := range []*policy.List{&o.Deny, &o.Allow, &o.Leasable} {
		for addrs := range list.Ranges() {
			open.RemoveRange(addrs)
		}
	}
	return cidrs(&open)
}

// ConfigMap returns the files as a manifest, with what is lost as its first lines.
func (f Flat) ConfigMap() string {
	var text strings.Builder
	for _, lost := range f.Lost {
		fmt.Fprintf(&text, "# Not carried over: %s\n", lost)
	}
	fmt.Fprintf(&text, "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: %+q\n", f.Metadata.Name)
	if f.Metadata.Namespace != "" {
		fmt.Fprintf(&text, "  namespace: %+q\n", f.Metadata.Namespace)
	}
	text.WriteString("data:\n")
	for _, key := range slices.Sorted(maps.Keys(f.Files)) {
		fmt.Fprintf(&text, "  %s: |\n", key)
		for line := range strings.Lines(f.Files[key]) {
			text.WriteString("    " + line)
		}
	}
	return text.String()
}
