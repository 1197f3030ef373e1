package leases

import (
	"bytes"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"pgregory.net/rapid"

	"fastlet-egress/internal/policy"
)

// Properties run on one seed unless -rapid.seed says otherwise.
func init() {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
}

const grace = time.Minute

var web, web2, internal = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("10.0.0.1")

// rulesOf reads "deny; allow a.test 80,443", or JSON. The operator denies never.test and allows always.test.
func rulesOf(text string) policy.Evaluator {
	if !strings.HasPrefix(text, "{") {
		parts := strings.Split(text, "; ")
		for i, part := range parts[1:] {
			words := append(strings.Fields(part), "")
			parts[i+1] = fmt.Sprintf(`{"action":%q,"target":%q,"ports":[%s]}`, words[0], words[1], words[2])
		}
		text = fmt.Sprintf(`{"defaultAction":%q,"egress":[%s]}`, parts[0], strings.Join(parts[1:], ","))
	}
	list := func(name policy.Name) policy.List {
		var builder policy.ListBuilder
		builder.Add(policy.Target{Pattern: policy.Pattern{Name: name}}, "list", 1)
		return builder.List()
	}
	overlay := &policy.Overlay{Deny: list("never.test"), Allow: list("always.test")}
	return policy.Evaluator{Pod: &policy.Pod{}, Overlay: overlay, Policy: policy.MustParse(text)}
}

// rig is a book, a clock, and a kernel that knows only what edits have told it.
type rig struct {
	t      rapid.TB
	book   *Book
	rules  policy.Evaluator
	now    time.Time
	kernel map[policy.LeaseKey]time.Time
}

func newRig(t rapid.TB, rules string) *rig {
	return &rig{t, NewBook(grace), rulesOf(rules), time.Unix(1e9, 0), map[policy.LeaseKey]time.Time{}}
}

func (r *rig) commit(edit Edit) Edit {
	r.t.Helper()
	for _, t := range edit.Revoke {
		delete(r.kernel, t.LeaseKey)
	}
	for _, t := range edit.Grant {
		if r.kernel[t.LeaseKey].After(r.now) && !t.Held {
			r.t.Fatalf("%+v is granted as new, but the kernel has it", t)
		}
		r.kernel[t.LeaseKey] = t.Until
	}
	edit.Apply()
	return edit
}

// answer is the reply to the first name of a chain, such as "a.test cdn.test".
func (r *rig) answer(chain string, ttl time.Duration, addrs ...netip.Addr) (answer Answer) {
	names := strings.Fields(chain)
	answer.Name = policy.Name(names[0])
	for _, name := range names[1:] {
		answer.Chain = append(answer.Chain, policy.Hop{Target: policy.Name(name), Expires: r.now.Add(ttl)})
	}
	for _, addr := range addrs {
		answer.Addrs = append(answer.Addrs, policy.TimedAddr{Addr: addr, Expires: r.now.Add(ttl)})
	}
	return answer
}

// admit takes an answer the way the daemon does: by the short cut, if there is one.
func (r *rig) admit(answer Answer) (allowed bool) {
	r.t.Helper()
	if r.book.Covers(r.rules, answer, r.now) {
		return true
	}
	edit, outcomes := r.book.Admit(r.rules, []Answer{answer}, r.now)
	if r.commit(edit); outcomes[0].Err != nil {
		r.t.Fatalf("%s: %v", answer.Name, outcomes[0].Err)
	}
	return outcomes[0].Allowed
}

func (r *rig) lookUp(chain string, ttl time.Duration, addrs ...netip.Addr) (allowed bool) {
	r.t.Helper()
	return r.admit(r.answer(chain, ttl, addrs...))
}

func (r *rig) block(name string, ttl time.Duration, addr netip.Addr) {
	answer := r.answer(name, ttl, addr)
	answer.Blocks = true
	r.admit(answer)
}

func (r *rig) change(rules string, mode Mode) (edit Edit) {
	r.t.Helper()
	r.rules = rulesOf(rules)
	r.book, edit = r.book.Rework(r.rules, mode, r.now)
	return r.commit(edit)
}

func (r *rig) pass(d time.Duration) { r.now = r.now.Add(d) }

// use lets time pass with renewals, while addr is used in that way.
func (r *rig) use(addr netip.Addr, use Use, d time.Duration) {
	for range d / RenewalPeriod(grace) {
		r.pass(RenewalPeriod(grace))
		r.commit(r.book.Renew(r.rules, map[netip.Addr]Use{addr: use}, r.now, r.now))
	}
}

func (r *rig) mayAsk(name policy.Name) bool { return r.book.Lookup(r.rules, name, r.now).Allowed }

func (r *rig) inKernel(addr netip.Addr, tcp bool) policy.Lease {
	var keys []policy.LeaseKey
	for key, until := range r.kernel {
		if key.Addr == addr && until.After(r.now) {
			keys = append(keys, key)
		}
	}
	return policy.LeaseOf(slices.Values(keys), tcp)
}

// mappings counts those of the addresses and of the aliases.
func (r *rig) mappings() (count int) {
	for _, group := range r.book.byChain() {
		count += len(group.members)
	}
	return count
}

func (r *rig) encode() []byte {
	r.t.Helper()
	var file bytes.Buffer
	if err := r.book.Encode(&file, Header{}); err != nil {
		r.t.Fatal(err)
	}
	return file.Bytes()
}

// restart reads a book's file as the next process would, and fills an empty kernel from it.
func (r *rig) restart(file []byte) {
	r.t.Helper()
	r.book.quota.Release(r.book.uid)
	book, _, err := r.book.quota.Decode(r.book.uid, grace, bytes.NewReader(file), r.now)
	if err != nil {
		r.t.Fatal(err)
	}
	clear(r.kernel)
	var edit Edit
	r.book, edit = book.Rework(r.rules, Keep, r.now)
	r.commit(edit)
}

func (r *rig) adopt(held []Element) {
	r.book.Adopt(held)
	for _, element := range r.book.Held() {
		r.kernel[element.LeaseKey] = element.Until
	}
}

func describe(lease policy.Lease) string {
	text := lease.Ports.String()
	for _, part := range []struct {
		word string
		set  bool
	}{{"open", lease.Open}, {"always", lease.Always}, {"blocked", lease.Blocked}} {
		if part.set {
			text += " " + part.word
		}
	}
	return strings.TrimSpace(text)
}

// holds checks what the kernel holds for TCP, and that the book says the same.
func (r *rig) holds(addr netip.Addr, want string) {
	r.t.Helper()
	if kernel, book := describe(r.inKernel(addr, true)), describe(r.book.Lease(addr, r.now)); kernel != want || book != want {
		r.t.Fatalf("%s: the kernel holds %q and the book says %q, want %q", addr, kernel, book, want)
	}
}

func (r *rig) holdsForUDP(addr netip.Addr, want string) {
	r.t.Helper()
	if kernel, book := describe(r.inKernel(addr, false)), describe(r.book.LeaseFor(policy.Flow{Addr: addr}, r.now)); kernel != want || book != want {
		r.t.Fatalf("%s: for UDP the kernel holds %q and the book says %q, want %q", addr, kernel, book, want)
	}
}
