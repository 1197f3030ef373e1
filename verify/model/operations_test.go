package model

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	rulefiles "fastlet-egress/overlay"
	"fastlet-egress/verify/lab"
)

// operate performs one random operation on the daemon and on the reference.
func (r *run) operate(s *subject) {
	type choice struct {
		weight int
		when   bool
		do     func()
	}
	slot, quarantined := s.box != nil, r.quarantined[s.uid]
	choices := []choice{
		{8, s.active(), s.lookUpSome},
		{9, s.bound, s.put},
		{1, s.policy != nil, s.reset},
		{4, true, r.reload},
		{2, true, r.killAndRestart},
		{1, s.bound && !quarantined, func() { s.quarantine(true) }},
		{20, s.bound && quarantined, func() { s.quarantine(false) }},
		{40, !s.bound, func() { s.bindAnew(s.uid) }},
		{40, s.policy != nil && !s.ready, s.activate},
		{2, slot && s.bound, s.bindAgain},
		{15, slot && s.bound && s.policy == nil, s.bindAgain},
		{1, slot && s.bound, s.replay},
		{1, slot && s.bound, s.bindNull},
		{1, slot && s.bound, func() { s.bindAnew(s.uid) }},
		{1, slot && s.bound, func() { s.bindAnew(fmt.Sprint("tenant-", r.step)) }},
		{1, slot && s.bound, s.remove},
	}
	var lots []func()
	for _, c := range choices {
		if c.when {
			lots = append(lots, slices.Repeat([]func(){c.do}, c.weight)...)
		}
	}
	pick(r.dice, lots)()
}

func (s *subject) lookUpSome() {
	for range 4 {
		s.lookUp(s.run.dice.name())
	}
}

func (s *subject) lookUp(name string) {
	r := s.run
	ipv6, kind := r.dice.oneIn(8) || r.pod.sidecar && r.dice.oneIn(4), dns.TypeA
	if ipv6 {
		kind = dns.TypeAAAA
	}
	network := pick(r.dice, []string{"udp", "udp", "udp", "tcp"})
	// Port 53 is ours at any address.
	server := pick(r.dice, []string{lab.Resolver1, lab.Resolver2, lab.Web})
	answer := s.ask(network, server, lab.Query(r.dice.spell(target(name)), kind))
	r.note("%s: look up %s %s: %s %v", s.uid, name, dns.TypeToString[kind], answer.Code(), answer.Addresses())

	least := reply{code: "NXDOMAIN", by: "inactive", secret: true}
	most := least
	if s.active() {
		var sure, maybe book
		least, sure = s.sure.lookUp(s.reference(), name, ipv6)
		most, maybe = s.maybe.lookUp(s.reference(), name, ipv6)
		s.maybe = s.maybe.with(maybe)
		s.sure = s.sure.with(sure).uncrowded(s.maybe)
	}
	is := func(want reply) bool {
		return answer.Code() == want.code && slices.Equal(slices.Sorted(slices.Values(answer.Addresses())), slices.Sorted(slices.Values(texts(want.addrs))))
	}
	if !is(least) && !is(most) {
		r.t.Fatalf("%s: %s: got %s %v, want %s %v by %s", s.uid, name, answer.Code(), answer.Addresses(), least.code, least.addrs, least.by)
	}
	asked := slices.ContainsFunc(r.resolvers, func(upstream *lab.Resolver) bool { return upstream.Asked(name) > 0 })
	if most.secret && asked && !slices.Contains(hostNames, name) {
		r.t.Fatalf("%s: %s has reached an upstream", s.uid, name)
	}
	if is(least) && is(most) {
		r.tally.add("lookup %s by %s", least.code, least.by)
	}
}

// nextPolicy returns a policy, the text to send, and whether the daemon has to take it.
func (s *subject) nextPolicy() (p *subjectPolicy, text string, valid bool) {
	r := s.run
	p = r.dice.policy()
	ref := reference{r.pod, r.overlay, p}
	valid = !slices.ContainsFunc(p.servers, func(server netip.Addr) bool { return !ref.mayAskServer(server) })
	if byID := r.dice.oneIn(8); !byID || !valid || r.pod.sidecar {
		return p, p.text, valid
	}
	id := fmt.Sprint("config-", r.step)
	r.note("store %s: %s", id, p.text)
	r.lab.API.Call(http.MethodPut, "/sandbox-configs/"+id, `{"name":"model","config":{"network_policy":`+p.text+`}}`).Want(http.StatusCreated)
	return p, `{"sandbox_config_id":"` + id + `"}`, valid
}

func taken(reply lab.Reply, valid bool, status int) bool {
	if !valid {
		status = http.StatusBadRequest
	}
	reply.Want(status)
	return valid
}

func (s *subject) put() {
	p, text, valid := s.nextPolicy()
	drop := s.run.dice.oneIn(2)
	s.run.note("%s: PUT, drop established %t: %s", s.uid, drop, text)
	path, status := "/policy", http.StatusOK
	if s.box != nil {
		path, text = s.box.PolicyPath(), `{"policy":`+text+`}`
	}
	if s.policy == nil {
		status = http.StatusCreated
	}
	if taken(s.run.lab.API.Call(http.MethodPut, fmt.Sprint(path, "?dropEstablished=", drop), text), valid, status) {
		s.replacePolicy(p, drop)
		s.awaitBlocks()
	}
}

func (s *subject) reset() {
	drop := s.run.dice.oneIn(2)
	s.run.note("%s: reset, drop established %t", s.uid, drop)
	if query := fmt.Sprint("?dropEstablished=", drop); s.box == nil {
		s.run.lab.API.Call(http.MethodPost, "/policy"+query, "").OK()
	} else {
		s.run.lab.API.Call(http.MethodDelete, s.box.PolicyPath()+query, nil).Want(http.StatusNoContent)
	}
	s.replacePolicy(denyAll, drop)
}

// bindAnew is a first binding, a rebind or, under another UID, a takeover.
func (s *subject) bindAnew(uid string) {
	p, text, valid := s.nextPolicy()
	if s.run.dice.oneIn(3) {
		// A binding may have an allow rule with an invalid target, which matches nothing.
		text = strings.Replace(text, `"egress":[`, `"egress":[{"action":"allow","target":"https://a.test/"},`, 1)
	}
	s.run.note("%s: bind under a new fence, in place of %s: %s", uid, s.uid, text)
	s.box, s.uid = s.box.Reset(uid), uid
	s.close() // even if the input is refused
	s.bound, s.ready, s.input, s.policy = false, false, nil, nil
	if taken(s.box.SetBinding(text), valid, http.StatusOK) {
		s.bound, s.input, s.policy = true, &text, p
	}
}

func (s *subject) bindAgain() {
	p, text, valid := s.nextPolicy()
	s.run.note("%s: bind under the same fence: %s", s.uid, text)
	if s.input != nil && *s.input == text {
		s.replay()
	} else if taken(s.box.SetBinding(text), valid, http.StatusOK) {
		s.input = &text
		s.replacePolicy(p, false)
		s.awaitBlocks()
	}
}

func (s *subject) bindNull() {
	s.run.note("%s: null binding", s.uid)
	if s.box.SetNullBinding().OK(); s.input != nil {
		s.close()
		s.input, s.policy, s.ready = nil, nil, false
	}
}

// replay changes nothing, not even after a PUT.
func (s *subject) replay() {
	s.run.note("%s: replay", s.uid)
	s.run.lab.Act(s.box.BindingEnvelope(s.input)).OK()
	if s.ready {
		s.box.Hook(lab.RuntimeReady).OK()
		s.box.Hook(lab.DataPlaneReady).OK()
	}
}

func (s *subject) activate() {
	s.run.note("%s: activate", s.uid)
	s.box.Hook(lab.DataPlaneReady).OK()
	s.ready = true
	s.awaitBlocks()
}

func (s *subject) remove() {
	s.run.note("%s: remove", s.uid)
	s.box.RemoveBinding().OK()
	s.close()
	s.bound, s.ready, s.input, s.policy = false, false, nil, nil
}

func (s *subject) path() string { return "/_egress/v1/subjects/" + s.uid }

func (s *subject) quarantine(on bool) {
	s.run.note("%s: quarantine %t", s.uid, on)
	method := http.MethodDelete
	if on {
		method = http.MethodPut
		s.close()
	}
	s.run.lab.API.Call(method, s.path()+"/quarantine", nil).OK()
	s.run.quarantined[s.uid] = on
	s.awaitBlocks()
}

func (r *run) reload() {
	previous := r.overlay
	r.overlay = r.dice.edit(previous)
	r.note("reload: %s", r.overlay)
	r.lab.ConfigMap.Apply(r.overlay.files())
	r.reloaded(previous)
}

func (r *run) reloaded(previous *overlay) {
	for _, s := range r.subjects {
		if s.active() {
			s.change(false, r.overlay.dropsLeases(previous))
		}
	}
}

func (r *run) killAndRestart() {
	stored := r.dice.oneIn(2)
	r.note("kill -9, with the books stored for sure: %t", stored)
	for _, s := range r.subjects {
		if stored && s.active() {
			r.lab.Eventually("the book of "+s.uid+" is stored", s.bookIsStored)
		}
	}
	r.lab.Egress.Kill()
	previous, reloads := r.overlay, r.dice.oneIn(3)
	if reloads {
		r.overlay = r.dice.edit(previous)
		r.note("meanwhile: %s", r.overlay)
		r.lab.ConfigMap.Publish(r.overlay.files())
	}
	for _, s := range r.subjects {
		s.killed(stored)
	}
	if reloads {
		r.reloaded(previous)
	}
	r.lab.Egress.Start()
	for _, s := range r.subjects {
		if s.box != nil && s.bound {
			s.replay()
		}
	}
	for _, s := range r.subjects {
		s.awaitBlocks()
	}
}

// bookIsStored reads the file as docs/state.md describes it.
func (s *subject) bookIsStored() bool {
	type storedClaim struct {
		Address netip.Addr
		Name    string // if empty, the name and the CNAMEs are those of the record before
		Via     []string
		Retired bool
	}
	var file struct {
		Overlay string
		Claims  []storedClaim
	}
	due := slices.DeleteFunc(slices.Clone(s.sure), func(c claim) bool { return !c.live() || c.nameless })
	data, err := os.ReadFile(filepath.Join(s.run.lab.Egress.StateDir, "leases", s.uid+".json"))
	if err != nil || json.Unmarshal(data, &file) != nil {
		return len(due) == 0
	}
	var named storedClaim
	for _, c := range file.Claims {
		if c.Name != "" {
			named = c
		}
		if !c.Retired {
			due = slices.DeleteFunc(due, claim{name: named.Name, via: named.Via, addr: c.Address}.sameAs)
		}
	}
	return len(due) == 0 && file.Overlay == s.run.overlay.leaseDigest()
}

// leaseDigest tells a book that was written after the last reload from an older one. It decides no verdict.
func (o *overlay) leaseDigest() string {
	files := rulefiles.Files{}
	for key, text := range o.files() {
		files[key] = []byte(text)
	}
	revision, _ := rulefiles.Parse(files)
	return revision.Overlay.LeaseDigest
}

// awaitBlocks waits for the background lookups that follow a policy's application.
func (s *subject) awaitBlocks() {
	if !s.active() || len(s.reference().blockedNames()) == 0 {
		return
	}
	if s.blockedSince.IsZero() {
		s.blockedSince = s.run.stepBegun
	}
	type listedLease struct {
		Address netip.Addr
		Names   []string
	}
	s.blocked = s.reference().blockedNames()
	s.run.lab.Eventually("the addresses of "+strings.Join(s.blocked, ", ")+" are closed", func() bool {
		var detail struct{ Leases []listedLease }
		s.run.lab.API.Get(s.path()).OK().Decode(&detail)
		for _, name := range s.blocked {
			for _, addr := range s.addressesOf([]string{name}) {
				if !slices.ContainsFunc(detail.Leases, func(l listedLease) bool { return l.Address == addr && slices.Contains(l.Names, name) }) {
					return time.Since(s.blockedSince) > seedTime
				}
			}
		}
		return true
	})
}
