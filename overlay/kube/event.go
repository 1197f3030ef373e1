package kube

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/overlay"
)

const (
	component     = "fastlet-egress"
	refusedReason = "RulesRefused"

	maxMessage = 1024 // what the events.k8s.io API allows

	// eventTimeout is how long a slow API server can hold up the next revision.
	eventTimeout = 2 * time.Second
)

type event struct {
	Metadata       metadata    `json:"metadata"`
	InvolvedObject reference   `json:"involvedObject"`
	Type           string      `json:"type"`
	Reason         string      `json:"reason"`
	Message        string      `json:"message"`
	Source         eventSource `json:"source"`
	Count          int         `json:"count"`
	FirstTimestamp time.Time   `json:"firstTimestamp"`
	LastTimestamp  time.Time   `json:"lastTimestamp"`
}

type reference struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	metadata
}

type eventSource struct {
	Component string `json:"component"`
	Host      string `json:"host,omitempty"`
}

// Refused leaves a Warning Event on each ConfigMap that has a problem, and on
// each whose edit another's problem holds up.
func (s *Source) Refused(ctx context.Context, problems []overlay.Problem) {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	var posts sync.WaitGroup
	defer posts.Wait()
	for i, part := range s.revision {
		atFault := slices.ContainsFunc(problems, func(problem overlay.Problem) bool {
			holder, known := s.holders[problem.File]
			return !known || holder == i
		})
		if !atFault && !part.edited {
			continue
		}
		warning := s.warning(part, s.describe(problems, i))
		posts.Go(func() {
			if err := s.client.createEvent(ctx, warning); err != nil && !hasStatus(err, http.StatusConflict) {
				s.log.Warn("cannot leave an Event on the refused ConfigMap", zap.Stringer("configmap", part.name), zap.Error(err))
			}
		})
	}
}

// describe words the problems for the reader of one ConfigMap, its own first.
func (s *Source) describe(problems []overlay.Problem, reader int) string {
	var own, others []string
	for _, problem := range problems {
		holder, known := s.holders[problem.File]
		problem.File = ownKey(problem.File)
		if !known || holder == reader {
			own = append(own, problem.String())
		} else {
			others = append(others, fmt.Sprintf("in %s, %s", s.revision[holder].name, problem))
		}
	}
	message := "The last accepted rules stay in force: " + strings.Join(append(own, others...), "; ")
	if len(message) <= maxMessage {
		return message
	}
	const advice = "... (egress check lists them all)"
	return strings.ToValidUTF8(message[:maxMessage-len(advice)], "") + advice
}

// warning names the Event after the ConfigMap's version. Every pod comes to the
// same name, so the first one's Event stands and the others get a conflict.
func (s *Source) warning(about part, message string) event {
	digest := sha256.Sum256([]byte(about.metadata.UID + "/" + about.metadata.ResourceVersion))
	suffix := fmt.Sprintf(".%x", digest[:8])
	prefix := strings.TrimRight(about.name.Name[:min(len(about.name.Name), maxObjectName-len(suffix))], "-.")
	now := time.Now().UTC().Truncate(time.Second)
	return event{
		Metadata:       metadata{Namespace: about.name.Namespace, Name: prefix + suffix},
		InvolvedObject: reference{"v1", "ConfigMap", about.metadata},
		Type:           "Warning",
		Reason:         refusedReason,
		Message:        message,
		Source:         eventSource{component, s.instance},
		Count:          1,
		FirstTimestamp: now,
		LastTimestamp:  now,
	}
}
