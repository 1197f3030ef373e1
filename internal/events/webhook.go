package events

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/policy"
)

const (
	webhookWorkers = 4
	attemptTimeout = 5 * time.Second
	retries        = 3
	maxReplyBytes  = 64 << 10

	// alertLaneBytes bounds the queued alerts of one kind, so that packets cannot keep out lookups.
	alertLaneBytes = 256 << 10

	// invalidPacket is the rule of a packet that belongs to no flow, such as a late segment of a closed connection.
	invalidPacket = "invalid"
)

// alert is the body of a POST. Its first four fields are OpenSandbox's, and are all that a sidecar sends for a lookup.
type alert struct {
	Hostname  policy.Name `json:"hostname"`
	Timestamp string      `json:"timestamp"`
	Source    string      `json:"source"`
	SandboxID string      `json:"sandboxId"`
	Subject   string      `json:"subject,omitempty"`
	Rule      string      `json:"rule,omitempty"`

	// An alert for a lookup has none of these fields.
	Kind     Kind       `json:"kind,omitempty"`
	Address  netip.Addr `json:"address,omitzero"`
	Port     uint16     `json:"port,omitempty"`
	Protocol string     `json:"protocol,omitempty"`
	Method   string     `json:"method,omitempty"`
	Path     string     `json:"path,omitempty"`
}

func newAlert(e *Event, sidecarID string) alert {
	a := alert{Hostname: e.Name, Timestamp: e.Time.UTC().Format(time.RFC3339), Source: "opensandbox-egress", SandboxID: sidecarID}
	if e.Subject != PodSubject {
		a.SandboxID, a.Subject, a.Rule = e.Subject, e.Subject, e.Rule
	}
	if e.Kind != Lookup {
		a.Kind, a.Rule = e.Kind, e.Rule
		a.Address, a.Port, a.Protocol = e.Destination.Addr(), e.Destination.Port(), e.Protocol
		a.Method, a.Path = e.Method, e.Path
	}
	return a
}

// webhook tells a receiver of what a policy or the operator denied. Stream.Run runs its workers.
type webhook struct {
	cfg        Config
	client     *http.Client
	queue      queue
	firstPause time.Duration // doubles with each retry

	log                        *zap.Logger
	warn                       rate.Sometimes
	delivered, failed, dropped prometheus.Counter
}

// CheckWebhook returns the URL if it is valid. The error does not quote the URL, which often holds a secret.
func CheckWebhook(text string) (string, error) {
	if u, err := url.Parse(text); err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		return "", errors.New("the webhook is not an http:// or https:// URL with a host")
	}
	return text, nil
}

func newWebhook(cfg Config, reg prometheus.Registerer, log *zap.Logger) (*webhook, error) {
	outcomes := promauto.With(reg).NewCounterVec(prometheus.CounterOpts{
		Name: "egress_webhook_alerts_total", Help: "Alerts for the denied-host webhook, by how they ended.",
	}, []string{"outcome"})
	w := &webhook{
		cfg: cfg, firstPause: time.Second, log: log, warn: rate.Sometimes{Interval: time.Minute},
		delivered: outcomes.WithLabelValues("delivered"), failed: outcomes.WithLabelValues("failed"), dropped: outcomes.WithLabelValues("dropped"),
	}
	if cfg.Webhook == "" {
		return nil, nil
	}
	if _, err := CheckWebhook(cfg.Webhook); err != nil {
		return nil, err
	}
	if cfg.Dial == nil {
		return nil, errors.New("the webhook has no dialer")
	}
	if len(cfg.WebhookKinds) == 0 {
		w.cfg.WebhookKinds = []Kind{Lookup}
	}
	w.queue = newQueue(cfg.Memory, slices.Repeat([]int{alertLaneBytes}, len(w.cfg.WebhookKinds))...)
	w.client = &http.Client{
		Timeout:       attemptTimeout,
		Transport:     &http.Transport{DialContext: cfg.Dial, MaxIdleConnsPerHost: webhookWorkers, IdleConnTimeout: time.Minute},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return w, nil
}

func (w *webhook) accept(e Event, _ *subjectState) {
	if !e.isDenial() || e.Subject == "" || e.Rule == policy.ReasonInactive.String() || e.Rule == invalidPacket {
		return
	}
	lane := slices.Index(w.cfg.WebhookKinds, e.Kind)
	if lane >= 0 && !w.queue.put(&queuedEvent{Event: e, lane: lane}) {
		w.dropped.Inc()
	}
}

func (w *webhook) run(ctx context.Context) {
	defer w.client.CloseIdleConnections()
	for {
		e, ok := w.queue.take(ctx)
		if !ok {
			return
		}
		switch err := w.deliver(ctx, &e.Event); {
		case err == nil:
			w.delivered.Inc()
		case ctx.Err() != nil:
			return
		default:
			w.warn.Do(func() { w.log.Warn("the denied-host webhook is failing", zap.Error(err)) })
			w.failed.Inc()
		}
	}
}

func (w *webhook) deliver(ctx context.Context, e *Event) error {
	body, err := json.Marshal(newAlert(e, w.cfg.SandboxID))
	if err != nil {
		return err
	}
	for attempt := 0; ; attempt++ {
		final, err := w.post(ctx, body)
		if final || attempt == retries {
			return err
		}
		if !background.Sleep(ctx, w.firstPause<<attempt) {
			return ctx.Err()
		}
	}
}

func (w *webhook) post(ctx context.Context, body []byte) (final bool, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.cfg.Webhook, bytes.NewReader(body))
	if err != nil {
		return true, err
	}
	request.Header.Set("Content-Type", "application/json")
	if w.cfg.WebhookAuth != "" {
		request.Header.Set("Authorization", w.cfg.WebhookAuth)
	}
	reply, err := w.client.Do(request)
	if err != nil {
		return false, w.withoutSecrets(err)
	}
	defer reply.Body.Close()
	_, _ = io.CopyN(io.Discard, reply.Body, maxReplyBytes) // so that the connection can be reused
	if reply.StatusCode < http.StatusMultipleChoices {
		return true, nil
	}
	return reply.StatusCode < http.StatusInternalServerError, fmt.Errorf("status %d", reply.StatusCode)
}

// withoutSecrets drops the URL from a client's error, and the words of the Authorization header.
// The error may quote a reply that is not HTTP, and a receiver that echoes sends the header back.
func (w *webhook) withoutSecrets(err error) error {
	message := errors.Unwrap(err).Error()
	for word := range strings.FieldsSeq(w.cfg.WebhookAuth) {
		quoted := strconv.Quote(word)
		message = strings.NewReplacer(word, "[REDACTED]", quoted[1:len(quoted)-1], "[REDACTED]").Replace(message)
	}
	return errors.New(message)
}
