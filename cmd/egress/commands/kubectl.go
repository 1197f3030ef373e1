package commands

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"
)

const (
	// maxPodListSize is room for some ten thousand pods.
	maxPodListSize = 256 << 20

	// pipeGrace is how long a child of kubectl, such as a login plugin, may keep its pipes open after it.
	pipeGrace = time.Second
)

// kubectl runs the admin's own kubectl, which knows their clusters, logins and proxies.
type kubectl struct {
	kubeconfig, context string
	namespace           string
	allNamespaces       bool
	container           string
}

// pod is what we read of a Kubernetes pod.
type pod struct {
	Metadata struct{ Name, Namespace string }
	Status   struct{ Phase string }
}

// mayRun is false of a pod whose containers have not started yet, or have ended for good.
func (p pod) mayRun() bool {
	return !slices.Contains([]string{"Pending", "Succeeded", "Failed"}, p.Status.Phase)
}

// command prepares kubectl VERB OBJECT, with the flags that choose the cluster, and then rest.
func (k *kubectl) command(ctx context.Context, verb, object, namespace string, rest ...string) *exec.Cmd {
	args := []string{verb, object}
	for _, flag := range [][2]string{{"--kubeconfig", k.kubeconfig}, {"--context", k.context}, {"-n", namespace}} {
		if flag[1] != "" {
			args = append(args, flag[0], flag[1])
		}
	}
	cmd := exec.CommandContext(ctx, "kubectl", append(args, rest...)...)
	cmd.WaitDelay = pipeGrace
	return cmd
}

// exec prepares to run egress in a pod. It needs no shell there.
func (k *kubectl) exec(ctx context.Context, p pod, withStdin bool, args ...string) *exec.Cmd {
	rest := []string{"-c", k.container}
	if withStdin {
		rest = append(rest, "-i")
	}
	rest = append(rest, "--", "egress")
	return k.command(ctx, "exec", p.Metadata.Name, cmp.Or(p.Metadata.Namespace, k.namespace), append(rest, args...)...)
}

// pods lists the pods that have the labels and the name, either of which may be empty.
// What kubectl says meanwhile goes to notef at once, since it may be a request to log in.
func (k *kubectl) pods(ctx context.Context, selector, name string, timeout time.Duration, notef func(string, ...any)) ([]pod, error) {
	args, namespace := []string{"-o", "json"}, k.namespace
	if k.allNamespaces {
		args, namespace = append(args, "--all-namespaces"), ""
	}
	if selector != "" {
		args = append(args, "-l", selector)
	}
	if name != "" {
		args = append(args, "--field-selector", "metadata.name="+name)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no reply within %s", timeout))
	defer cancel()
	cmd := k.command(ctx, "get", "pods", namespace, args...)
	stdout := &cappedBuffer{limit: maxPodListSize}
	cmd.Stdout, cmd.Stderr = stdout, noteWriter(notef)
	err := cmd.Run()
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return nil, errors.New("--pool, --selector and --pod need kubectl, which is not in the PATH")
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return nil, fmt.Errorf("kubectl get pods: %w", cmp.Or(context.Cause(ctx), err))
	case stdout.overflowed:
		return nil, fmt.Errorf("kubectl get pods: the list has more than %d MiB; select fewer pods", maxPodListSize>>20)
	}
	var list struct{ Items []pod }
	if err := json.Unmarshal(stdout.kept.Bytes(), &list); err != nil {
		return nil, fmt.Errorf("kubectl get pods: %w", err)
	}
	slices.SortFunc(list.Items, func(a, b pod) int {
		return cmp.Or(strings.Compare(a.Metadata.Namespace, b.Metadata.Namespace), strings.Compare(a.Metadata.Name, b.Metadata.Name))
	})
	return list.Items, nil
}

var errNoPods = errors.New("no running pod")

func (k *kubectl) noPods(selector, name string) error {
	var wanted []string
	if name != "" {
		wanted = append(wanted, "the name "+name)
	}
	if selector != "" {
		wanted = append(wanted, "the labels "+selector)
	}
	err := fmt.Errorf("%w has %s", errNoPods, strings.Join(wanted, " and "))
	switch {
	case k.allNamespaces:
		return err
	case k.namespace != "":
		return fmt.Errorf("%w in the namespace %s", err, k.namespace)
	}
	return fmt.Errorf("%w in kubectl's current namespace; OpenSandbox's pools are found with -n opensandbox-dataplane", err)
}

// noteWriter passes on what kubectl writes to its standard error, line by line.
type noteWriter func(string, ...any)

func (notef noteWriter) Write(text []byte) (int, error) {
	for line := range strings.Lines(string(text)) {
		notef("kubectl: %s", strings.TrimSpace(line))
	}
	return len(text), nil
}

// cappedBuffer keeps the first bytes that are written to it.
type cappedBuffer struct {
	limit      int
	kept       bytes.Buffer
	overflowed bool
}

func (b *cappedBuffer) Write(data []byte) (int, error) {
	room := b.limit - b.kept.Len()
	b.overflowed = b.overflowed || len(data) > room
	b.kept.Write(data[:min(len(data), room)])
	return len(data), nil
}

// execError is a kubectl exec that has failed. It may be kubectl that failed, or egress in the pod.
type execError struct {
	status int
	said   string // on standard error
}

func (e execError) Error() string {
	return cmp.Or(e.said, fmt.Sprint("kubectl exec ended with status ", e.status))
}

// execFailure explains the error of running a command that exec has prepared.
func execFailure(ctx context.Context, err error, stderr *cappedBuffer) error {
	var exit *exec.ExitError
	switch {
	case err == nil || errors.Is(err, exec.ErrWaitDelay):
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case !errors.As(err, &exit):
		return err
	}
	var lines []string
	for line := range strings.Lines(stderr.kept.String()) {
		line = strings.TrimSpace(line)
		if line != "" && !strings.HasPrefix(line, "command terminated with exit code") {
			lines = append(lines, line)
		}
	}
	return execError{exit.ExitCode(), strings.Join(lines, "; ")}
}
