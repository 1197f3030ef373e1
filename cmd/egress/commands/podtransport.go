package commands

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// podTransport carries requests to the daemon of a pod, through "kubectl exec -- egress request".
// It makes one request at a time.
type podTransport struct {
	kubectl *kubectl
	pod     pod

	// older is set once the pod's egress has shown that it lacks the command "request".
	older bool

	// With keepOpen, all requests go through one kubectl, which runs until close.
	keepOpen bool
	session  *podSession
}

func (t *podTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if !t.older {
		exchange := t.execRequest
		if t.keepOpen {
			exchange = t.requestInSession
		}
		reply, err := exchange(r)
		t.older = lacksRequestCommand(err)
		if !t.older {
			return reply, err
		}
	}
	return t.askOlder(r)
}

// execRequest puts the method and path on the command line, where the cluster's audit log shows them.
func (t *podTransport) execRequest(r *http.Request) (*http.Response, error) {
	args := []string{requestCommandName, r.Method, r.URL.RequestURI()}
	for name, values := range r.Header {
		for _, value := range values {
			args = append(args, name+": "+value)
		}
	}
	var stdin io.Reader
	if r.ContentLength > 0 {
		stdin = r.Body
		args = append(args, fmt.Sprint("Content-Length: ", r.ContentLength))
	}
	printed, err := t.run(r.Context(), stdin, args...)
	if err != nil {
		return nil, err
	}
	reply, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(printed)), r)
	if err != nil {
		return nil, fmt.Errorf("the container printed %.60q, which is no reply of egress", printed)
	}
	return reply, nil
}

// run runs egress in the pod, and returns what it has printed even if it fails.
func (t *podTransport) run(ctx context.Context, stdin io.Reader, args ...string) ([]byte, error) {
	cmd := t.kubectl.exec(ctx, t.pod, stdin != nil, args...)
	stdout, stderr := &cappedBuffer{limit: maxReplySize}, &cappedBuffer{limit: maxErrorSize}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stderr
	err := cmd.Run()
	if stdout.overflowed {
		return nil, fmt.Errorf("the reply has more than %d MiB", maxReplySize>>20)
	}
	return stdout.kept.Bytes(), execFailure(ctx, err, stderr)
}

func lacksRequestCommand(err error) bool {
	var failed execError
	return errors.As(err, &failed) && strings.Contains(failed.said, `unknown command "`+requestCommandName+`"`)
}
