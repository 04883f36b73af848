// Package jobsotel reports a job runner to OpenTelemetry: a span for each attempt, and metrics of the attempts and the queue.
//
// It records neither a job's arguments nor the text of its error, since both may hold users' data.
package jobsotel

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
)

const scope = "github.com/dblease/dblease/lease/jobs/jobsotel"

const (
	kindKey    = attribute.Key("dblease.job.kind")
	outcomeKey = attribute.Key("dblease.job.outcome")
	stateKey   = attribute.Key("dblease.job.state")
)

// parentHeader is the W3C header whose value is stored with a job.
const parentHeader = "traceparent"

// Config says where the telemetry goes. A zero field means its default.
type Config struct {
	MeterProvider  metric.MeterProvider // the global one
	TracerProvider trace.TracerProvider // the global one
}

// Instrument gives each of r's attempts a span, linked to the span that enqueued the job, and records its duration and outcome. Call it
// before r's other calls of Around, and in processes that only enqueue too.
func Instrument(r *jobs.Runner, cfg Config) error {
	tracer := cmp.Or(cfg.TracerProvider, otel.GetTracerProvider()).Tracer(scope)
	duration, err := cfg.meter().Float64Histogram("dblease.job.duration", metric.WithUnit("s"),
		metric.WithDescription("Time taken by an attempt of a job."),
		metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 60, 300, 3600))
	if err != nil {
		return err
	}
	r.SaveTrace(saveSpan)
	r.Around(func(ctx context.Context, job jobs.Job, run func(context.Context) error) error {
		ctx, span := tracer.Start(ctx, job.Kind, trace.WithNewRoot(), trace.WithSpanKind(trace.SpanKindConsumer),
			trace.WithLinks(linksTo(jobs.SavedTrace(ctx))...),
			trace.WithAttributes(kindKey.String(job.Kind), attribute.Int64("dblease.job.id", job.ID), attribute.Int("dblease.job.attempt", job.Attempts)))
		began := time.Now()
		err := errNoReturn
		defer func() {
			outcome := jobs.OutcomeOf(ctx, err)
			duration.Record(ctx, time.Since(began).Seconds(), metric.WithAttributes(kindKey.String(job.Kind), outcomeKey.String(string(outcome))))
			span.SetAttributes(outcomeKey.String(string(outcome)))
			if outcome == jobs.Retried || outcome == jobs.Failed {
				span.SetStatus(codes.Error, string(outcome))
			}
			span.End()
		}()
		err = run(ctx)
		return err
	})
	return nil
}

var errNoReturn = errors.New("dblease: the attempt did not return")

func (c Config) meter() metric.Meter {
	return cmp.Or(c.MeterProvider, otel.GetMeterProvider()).Meter(scope)
}

func saveSpan(ctx context.Context) string {
	headers := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, headers)
	return headers[parentHeader]
}

func linksTo(saved string) []trace.Link {
	ctx := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{parentHeader: saved})
	if link := trace.LinkFromContext(ctx); link.SpanContext.IsValid() {
		return []trace.Link{link}
	}
	return nil
}

// ObserveQueue reports the length of q and the age of its oldest due job, until ctx ends. Each collection of metrics calls
// [jobs.Queue.Counts] with the values of ctx, which reads the whole queue. So for a database queue, one process is enough.
func ObserveQueue(ctx context.Context, q jobs.Queue, cfg Config) error {
	meter := cfg.meter()
	length, lengthErr := meter.Int64ObservableGauge("dblease.job.queue.length", metric.WithUnit("{job}"),
		metric.WithDescription("Jobs in the queue, by kind and state."))
	age, ageErr := meter.Float64ObservableGauge("dblease.job.queue.oldest_due", metric.WithUnit("s"),
		metric.WithDescription("The longest that a due job of a kind has waited for a worker."))
	if err := errors.Join(lengthErr, ageErr); err != nil {
		return err
	}
	w := &watched{queue: q, values: lease.Detach(ctx), kinds: map[string]bool{}}
	registration, err := meter.RegisterCallback(func(collection context.Context, o metric.Observer) error {
		counts, err := w.counts(collection)
		for _, c := range counts {
			kind := kindKey.String(c.Kind)
			for state, n := range map[string]int{"due": c.Due, "delayed": c.Delayed, "running": c.Running, "failed": c.Failed} {
				o.ObserveInt64(length, int64(n), metric.WithAttributes(kind, stateKey.String(state)))
			}
			o.ObserveFloat64(age, c.OldestDue.Seconds(), metric.WithAttributes(kind))
		}
		return err
	}, length, age)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() {
		if err := registration.Unregister(); err != nil {
			otel.Handle(err)
		}
	})
	return nil
}

// watched is a queue whose metrics are collected. Goroutines may share it.
type watched struct {
	queue  jobs.Queue
	values context.Context

	mu    sync.Mutex // guards kinds
	kinds map[string]bool
}

// counts also has zeros for each kind that has had jobs, so that its series does not stop at its last value.
func (w *watched) counts(collection context.Context) (map[string]jobs.Count, error) {
	ctx, cancel := context.WithCancel(w.values)
	defer cancel()
	defer context.AfterFunc(collection, cancel)()
	present, err := w.queue.Counts(ctx)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	all := map[string]jobs.Count{}
	for kind := range w.kinds {
		all[kind] = jobs.Count{Kind: kind}
	}
	for _, c := range present {
		w.kinds[c.Kind] = true
		all[c.Kind] = c
	}
	return all, nil
}
