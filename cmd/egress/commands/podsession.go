package commands

import (
	"bufio"
	"cmp"
	"context"
	"io"
	"net/http"
	"os/exec"
	"time"
)

// podSession is a "kubectl exec -i -- egress request" that stays open. Polling with a new
// kubectl each time would load the API server and fill its audit log.
type podSession struct {
	cmd     *exec.Cmd
	kill    context.CancelFunc
	stdin   io.WriteCloser
	stdout  io.ReadCloser
	replies *bufio.Reader
	stderr  cappedBuffer // to be read only after cmd.Wait
}

func (t *podTransport) openSession() (s *podSession, err error) {
	ctx, kill := context.WithCancel(context.Background())
	s = &podSession{cmd: t.kubectl.exec(ctx, t.pod, true, requestCommandName), kill: kill, stderr: cappedBuffer{limit: maxErrorSize}}
	s.cmd.Stderr = &s.stderr
	if s.stdin, err = s.cmd.StdinPipe(); err == nil {
		s.stdout, err = s.cmd.StdoutPipe()
	}
	if err == nil {
		err = s.cmd.Start()
	}
	if err != nil {
		kill()
		return nil, err
	}
	s.replies = bufio.NewReader(s.stdout)
	return s, nil
}

// requestInSession closes the session after any failure, and opens a new one for the next request.
func (t *podTransport) requestInSession(r *http.Request) (reply *http.Response, err error) {
	if t.session == nil {
		if t.session, err = t.openSession(); err != nil {
			return nil, err
		}
	}
	s := t.session
	stop := context.AfterFunc(r.Context(), s.abort)
	reply, err = s.exchange(r)
	if interrupted := !stop(); err == nil && !interrupted {
		return reply, nil
	}
	t.session = nil
	failure := execFailure(r.Context(), s.end(), &s.stderr)
	return nil, cmp.Or(context.Cause(r.Context()), failure, err)
}

func (s *podSession) exchange(r *http.Request) (*http.Response, error) {
	if err := r.Write(s.stdin); err != nil {
		return nil, err
	}
	reply, err := http.ReadResponse(s.replies, r)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(http.MaxBytesReader(nil, reply.Body, maxReplySize))
	if err != nil {
		return nil, err
	}
	return newReply(reply.StatusCode, body), nil
}

// abort closes the pipes too, which a child of kubectl may hold open.
func (s *podSession) abort() {
	s.kill()
	s.stdin.Close()
	s.stdout.Close()
}

// end gives kubectl a moment to pass on the end of its input, which ends the process in the pod.
func (s *podSession) end() error {
	defer s.kill()
	s.stdin.Close()
	timer := time.AfterFunc(2*pipeGrace, s.kill)
	defer timer.Stop()
	return s.cmd.Wait()
}

// keepOpen makes a pod's requests share one kubectl from now on, until close.
func (d *daemon) keepOpen() {
	if t, isPod := d.transport.(*podTransport); isPod {
		t.keepOpen = true
	}
}

func (d *daemon) close() {
	if t, isPod := d.transport.(*podTransport); isPod && t.session != nil {
		_ = t.session.end() // nobody waits for an answer any more
		t.session = nil
	}
}
