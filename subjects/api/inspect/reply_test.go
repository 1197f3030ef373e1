package inspect

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

func TestAPageIsWrittenAsItsJSON(t *testing.T) {
	for _, list := range [][]events.Event{{}, {{Name: "a.test"}, {Error: "\u009b2J"}}} {
		page := EventPage{Subject: `"events":[`, Events: list, Cursor: 7, Missed: []string{"a"}}
		var got bytes.Buffer
		want, _ := json.Marshal(page)
		if err := writeJSON(&got, page); err != nil || got.String() != string(policy.EscapeJSON(want))+"\n" {
			t.Errorf("got %s, %v; want %s", &got, err, want)
		}
	}
}

func TestLargeRepliesTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const requests = 16
		started, finish := make(chan struct{}, requests), make(chan struct{})
		handle := largeReplies{turns: make(chan struct{}, maxLargeReplies)}.limit(func(http.ResponseWriter, *http.Request) {
			started <- struct{}{}
			<-finish
		})
		for range requests {
			go handle(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
		}
		synctest.Wait()
		atOnce := len(started)
		close(finish)
		synctest.Wait()
		if atOnce != maxLargeReplies || len(started) != requests {
			t.Errorf("%d were served at once, and %d in all", atOnce, len(started))
		}
	})
}
