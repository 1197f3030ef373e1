package events

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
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
)

// alert is the body that OpenSandbox's egress posts. The last two fields are ours,
// and a sidecar leaves them out.
type alert struct {
	Hostname  policy.Name `json:"hostname"`
	Timestamp string      `json:"timestamp"`
	Source    string      `json:"source"`
	SandboxID string      `json:"sandboxId"`
	Subject   string      `json:"subject,omitempty"`
	Rule      string      `json:"rule,omitempty"`
}

// webhook tells a receiver of the lookups that a policy denied.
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
	w.queue = newQueue(cfg.Memory)
	w.client = &http.Client{
		Timeout:       attemptTimeout,
		Transport:     &http.Transport{DialContext: cfg.Dial, MaxIdleConnsPerHost: webhookWorkers, IdleConnTimeout: time.Minute},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return w, nil
}

func (w *webhook) accept(e Event, _ *subjectState) {
	byPolicy := e.Kind == Lookup && e.isDenial() && e.Subject != "" && e.Rule != policy.ReasonInactive.String()
	if byPolicy && !w.queue.put(&e, 0) {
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
	a := alert{Hostname: e.Name, Timestamp: e.Time.UTC().Format(time.RFC3339), Source: "opensandbox-egress", SandboxID: w.cfg.SandboxID}
	if e.Subject != PodSubject {
		a.SandboxID, a.Subject, a.Rule = e.Subject, e.Subject, e.Rule
	}
	body, err := json.Marshal(a)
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
	reply, err := w.client.Do(request)
	if err != nil {
		return false, errors.Unwrap(err) // without the URL
	}
	defer reply.Body.Close()
	_, _ = io.CopyN(io.Discard, reply.Body, maxReplyBytes) // so that the connection can be reused
	if reply.StatusCode < http.StatusMultipleChoices {
		return true, nil
	}
	return reply.StatusCode < http.StatusInternalServerError, fmt.Errorf("status %d", reply.StatusCode)
}
