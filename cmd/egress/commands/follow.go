package commands

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/subjects/api/inspect"
)

const (
	// followPeriod is how often --follow polls. With polling, a stalled client cannot hold up the daemon.
	followPeriod = 200 * time.Millisecond

	// execPeriod takes its place where each poll starts a kubectl: for a pod that is older, or does not answer.
	execPeriod = 2 * time.Second

	// followedPods is how many kubectl processes --follow keeps running, unless --parallel allows more.
	followedPods = 64
)

// relistPeriod is how often --follow looks for pods that have come or gone. Tests shorten it.
var relistPeriod = 15 * time.Second

// follower prints the events of several daemons as they come. It has a goroutine that polls each daemon,
// and one that lists the pods. All of them report to run, which alone prints and changes the fields.
type follower struct {
	*eventReader
	out   *output
	query url.Values // read-only

	goroutines sync.WaitGroup
	pages      chan eventPage
	podLists   chan []*daemon

	stop    map[string]context.CancelFunc // by pod, for each daemon that is polled
	waiting map[string]bool               // the pods of which the user knows that they do not answer
}

// followAll goes on until it is interrupted, across restarts of a daemon and replacements of pods.
func (r *eventReader) followAll(out *output, whom []*daemon, query url.Values) error {
	if len(whom) > r.mostFollowed() {
		return fmt.Errorf("--follow keeps a kubectl running for each of the %d pods; allow that with --parallel %[1]d, or choose fewer with --subject or --selector", len(whom))
	}
	past, err := r.readPast(out, whom, query)
	if err != nil {
		return err
	}
	if uid := past[0].value.Subject; uid != "" {
		query.Set("subject", uid) // an address may pass to another sandbox
	}
	f := &follower{
		eventReader: r, out: out, query: query, pages: make(chan eventPage), podLists: make(chan []*daemon),
		stop: map[string]context.CancelFunc{}, waiting: map[string]bool{},
	}
	for _, pod := range slices.Sorted(maps.Keys(out.failures)) {
		f.noteFailure(pod, out.failures[pod])
	}
	ctx, cancel := context.WithCancel(out.cmd.Context())
	defer f.goroutines.Wait()
	defer cancel()
	for _, d := range whom {
		var cursor *uint64
		if i := slices.IndexFunc(past, func(page eventPage) bool { return page.daemon == d }); i >= 0 {
			cursor = &past[i].value.Cursor
		}
		f.start(ctx, d, cursor)
	}
	if r.remote() {
		f.goroutines.Go(func() { background.Every(ctx, relistPeriod, func() { f.relist(ctx) }) })
	}
	return f.run(ctx)
}

func (r *eventReader) mostFollowed() int { return max(followedPods, r.parallel) }

func (f *follower) run(ctx context.Context) error {
	for {
		var err error
		select {
		case <-ctx.Done():
			return nil // an interrupt is how --follow is meant to end
		case page := <-f.pages:
			err = f.take(page)
		case pods := <-f.podLists:
			err = f.adjust(ctx, pods)
		}
		if err != nil {
			return err
		}
	}
}

// start polls a daemon. The cursor is nil if its past has not been read yet.
func (f *follower) start(ctx context.Context, d *daemon, cursor *uint64) {
	ctx, f.stop[d.pod] = context.WithCancel(ctx)
	query := maps.Clone(f.query)
	f.goroutines.Go(func() {
		d.keepOpen()
		defer d.close()
		for pause := followPeriod; background.Sleep(ctx, pause); {
			if cursor != nil {
				query.Del("tail")
				query.Del("since")
				query.Set("after", fmt.Sprint(*cursor))
			}
			page, err := call[inspect.EventPage](ctx, d, http.MethodGet, "events", query)
			if ctx.Err() != nil {
				return
			}
			if cursor == nil {
				page.Missed = nil // --tail has left those out
			}
			if err == nil {
				cursor = &page.Cursor
			}
			pause = followPeriod
			if d.pollsByExec() {
				pause = execPeriod
			}
			select {
			case f.pages <- eventPage{d, page, err}:
			case <-ctx.Done():
			}
		}
	})
}

func (d *daemon) pollsByExec() bool {
	t, isPod := d.transport.(*podTransport)
	return isPod && t.session == nil
}

func (f *follower) take(page eventPage) error {
	if f.stop[page.pod] == nil { // the pod has gone
		return nil
	}
	switch {
	case page.err != nil && len(f.stop) == 1 && !errors.Is(page.err, errUnavailable):
		return page.err
	case page.err != nil:
		f.noteFailure(page.pod, page.err)
		return nil //nolint:nilerr // the pod is asked again, and the others go on
	case f.waiting[page.pod] && page.pod != "":
		f.out.notef("pod %s answers again", page.pod)
	}
	f.forgive(page.pod)
	for _, uid := range page.value.Missed {
		f.out.notef("some events of %s%s came too fast to be shown", subjectOrUnknown(uid), page.onPod())
	}
	return f.print(f.out, page)
}

func (f *follower) noteFailure(pod string, err error) {
	switch {
	case f.waiting[pod]:
	case pod == "":
		f.out.notef("egress does not answer; waiting for it")
	default:
		f.out.notef("%v", err)
		f.out.podFailed(pod, err)
	}
	f.waiting[pod] = true
}

// forgive keeps a pod that has failed from counting against the exit status.
func (f *follower) forgive(pod string) {
	delete(f.waiting, pod)
	delete(f.out.failures, pod)
}

func (f *follower) relist(ctx context.Context) {
	pods, err := f.listPods(ctx, func(string, ...any) {})
	if err != nil && !errors.Is(err, errNoPods) {
		return // the pods that are known go on, and the next list may work
	}
	select {
	case f.podLists <- pods:
	case <-ctx.Done():
	}
}

// adjust follows the pods that run now. With --subject, the pods were chosen for good.
func (f *follower) adjust(ctx context.Context, pods []*daemon) error {
	for _, pod := range slices.Sorted(maps.Keys(f.stop)) {
		if !slices.ContainsFunc(pods, func(d *daemon) bool { return d.pod == pod }) {
			f.stop[pod]()
			delete(f.stop, pod)
			f.forgive(pod)
			f.out.notef("pod %s has gone", pod)
		}
	}
	if f.subject != "" {
		if len(f.stop) == 0 {
			return errors.New("the sandbox's pod has gone")
		}
		return nil
	}
	for _, d := range pods {
		switch {
		case f.stop[d.pod] != nil:
		case len(f.stop) >= f.mostFollowed():
			f.noteFailure(d.pod, podError{d.pod, errors.New("not followed, because that takes a higher --parallel")})
		default:
			f.forgive(d.pod)
			f.out.notef("following the new pod %s", d.pod)
			f.start(ctx, d, nil)
		}
	}
	return nil
}
