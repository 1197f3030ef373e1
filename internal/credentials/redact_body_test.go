package credentials

import (
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestPiecesOfABodyDoNotShowWhetherAGuessIsRight(t *testing.T) {
	redactor := Redactor{secrets: []*matcher{newMatcher([]string{"s3cret"})}}
	firstPiece := func(guess string) int {
		body := io.MultiReader(strings.NewReader("some text of the sandbox's "+guess), strings.NewReader(" and more"))
		n, _ := redactor.Body(body).Read(make([]byte, 100))
		return n
	}
	if right, wrong := firstPiece("s3c"), firstPiece("s3x"); right != wrong || right == 0 {
		t.Errorf("the first piece has %d bytes after a right guess, and %d after a wrong one", right, wrong)
	}
}

func TestABodyIsReleasedAtALinesEndOrAfterAPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		from, origin := io.Pipe()
		defer origin.Close()
		body := Redactor{secrets: []*matcher{newMatcher([]string{"s3cret"})}}.Body(from)
		for _, step := range []struct {
			sent, want string
			after      time.Duration
		}{{"data: 1\n\n", "data: 1\n\n", 0}, {"one s3c", "one ", pauseBeforeRelease}, {"ret\n", Redacted + "\n", 0}} {
			go func() { _, _ = io.WriteString(origin, step.sent) }()
			start, got := time.Now(), ""
			for len(got) < len(step.want) {
				buf := make([]byte, 100)
				n, _ := body.Read(buf)
				got += string(buf[:n])
			}
			if got != step.want || time.Since(start) != step.after {
				t.Errorf("%q came as %q after %s", step.sent, got, time.Since(start))
			}
		}
	})
}
